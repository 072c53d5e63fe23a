package wire

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
)

// ReadTLSFiles reads a certificate with its key, and a file of certificate authorities. An empty file name gives a nil result.
func ReadTLSFiles(cert, key, ca string) (certificates []tls.Certificate, authority *x509.CertPool, err error) {
	if cert != "" {
		pair, err := tls.LoadX509KeyPair(cert, key)
		if err != nil {
			return nil, nil, fmt.Errorf("%s and %s: %w", cert, key, err)
		}
		certificates = []tls.Certificate{pair}
	}
	if ca != "" {
		pem, err := os.ReadFile(ca)
		if err != nil {
			return nil, nil, err
		}
		if authority = x509.NewCertPool(); !authority.AppendCertsFromPEM(pem) {
			return nil, nil, fmt.Errorf("%s holds no PEM certificate", ca)
		}
	}
	return certificates, authority, nil
}
