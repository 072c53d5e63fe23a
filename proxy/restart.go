package proxy

import (
	"net/url"
	"reflect"

	"github.com/cacheproxy/cacheproxy/policy"
)

// needingRestart names the settings in which next differs from what the proxy started with, and that Reload does not apply.
func needingRestart(started, next *policy.Config) (settings []string) {
	for _, s := range []struct {
		name string
		same bool
	}{
		{"listen", started.Listen == next.Listen},
		{"admin", started.Admin == next.Admin},
		{"tls", (started.TLS == nil) == (next.TLS == nil)},
		{"protected_mode", started.ProtectedMode == next.ProtectedMode},
		{"limits", started.Limits == next.Limits},
		{"redis.url", withoutLogin(started.Redis.URL) == withoutLogin(next.Redis.URL)},
		{"redis.timeout", started.Redis.Timeout == next.Redis.Timeout},
		{"redis.sentinel", reflect.DeepEqual(sentinelsOf(started), sentinelsOf(next))},
		{"redis.cluster", reflect.DeepEqual(started.Redis.Cluster, next.Redis.Cluster)},
	} {
		if !s.same {
			settings = append(settings, s.name)
		}
	}
	return settings
}

func withoutLogin(redisURL string) string {
	u, err := url.Parse(redisURL)
	if err != nil {
		return redisURL
	}
	u.User = nil
	return u.String()
}

// sentinelsOf returns the Sentinels' settings without their credentials.
func sentinelsOf(cfg *policy.Config) (s policy.Sentinel) {
	if cfg.Redis.Sentinel != nil {
		s = *cfg.Redis.Sentinel
		s.Username, s.Password = "", ""
	}
	return s
}
