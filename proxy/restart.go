package proxy

import (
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
		{"redis.url", started.Redis.URL == next.Redis.URL},
		{"redis.timeout", started.Redis.Timeout == next.Redis.Timeout},
		{"redis.sentinel", reflect.DeepEqual(started.Redis.Sentinel, next.Redis.Sentinel)},
		{"redis.cluster", reflect.DeepEqual(started.Redis.Cluster, next.Redis.Cluster)},
	} {
		if !s.same {
			settings = append(settings, s.name)
		}
	}
	return settings
}
