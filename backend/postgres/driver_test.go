package postgres

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestTheTLSOptionsOfFrameworksAreHonoured(t *testing.T) {
	ca := testenv.NewCerts(t).CAFile
	for options, want := range map[string]struct{ required, verified, ownRoots bool }{
		"ssl=require":     {required: true},
		"ssl=verify-full": {required: true, verified: true},
		"sslmode=require&sslaccept=accept_invalid_certs": {required: true},
		"sslaccept=strict&sslmode=require&sslcert=" + ca: {required: true, verified: true, ownRoots: true},
	} {
		config, _, err := parseURL("postgres://app@db.example/shop?" + options)
		must(t, err)
		tls := config.TLSConfig
		if len(config.Fallbacks) == 0 != want.required || !tls.InsecureSkipVerify != want.verified || tls.RootCAs != nil != want.ownRoots {
			t.Errorf("%s: got %d fallbacks and %+v", options, len(config.Fallbacks), tls)
		}
		if len(config.RuntimeParams) != 2 {
			t.Errorf("%s: the server would be sent %v", options, config.RuntimeParams)
		}
	}
}
