package upstream

import (
	"crypto/tls"

	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

func clientTLS(files policy.RedisTLS) (*tls.Config, error) {
	certificates, authority, err := wire.ReadTLSFiles(files.Cert, files.Key, files.CA)
	return &tls.Config{Certificates: certificates, RootCAs: authority, ClientSessionCache: tls.NewLRUClientSessionCache(0)}, err
}
