package testenv

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// Certs is a certificate authority with a server certificate, for localhost and the loopback
// addresses, and a client certificate. The files are PEM.
type Certs struct {
	CAFile                        string
	ServerCertFile, ServerKeyFile string
	ClientCertFile, ClientKeyFile string

	Server          *tls.Config // verifies a client's certificate if it brings one
	Client          *tls.Config // trusts the authority, and brings the client certificate
	AnonymousClient *tls.Config // trusts the authority, and brings no certificate
}

// NewCerts creates a new authority, which trusts no certificate of another call.
func NewCerts(t testing.TB) *Certs {
	t.Helper()
	return newCerts(t, net.IPv4(127, 0, 0, 1), net.IPv6loopback)
}

// NewCertsForName is NewCerts with a server certificate that names localhost and no address.
func NewCertsForName(t testing.TB) *Certs {
	t.Helper()
	return newCerts(t)
}

func newCerts(t testing.TB, addresses ...net.IP) *Certs {
	t.Helper()
	ca := issue(t, nil, &x509.Certificate{
		Subject: pkix.Name{CommonName: uniqueName("authority")},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
	server := issue(t, &ca, &x509.Certificate{
		Subject:  pkix.Name{CommonName: "server"},
		DNSNames: []string{"localhost"}, IPAddresses: addresses,
		// A Redis replica shows its server certificate to its primary.
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	})
	client := issue(t, &ca, &x509.Certificate{
		Subject:     pkix.Name{CommonName: "client"},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
	roots := x509.NewCertPool()
	roots.AddCert(ca.Leaf)
	c := &Certs{
		Server:          &tls.Config{Certificates: []tls.Certificate{server}, ClientCAs: roots, ClientAuth: tls.VerifyClientCertIfGiven},
		Client:          &tls.Config{RootCAs: roots, ServerName: "localhost", Certificates: []tls.Certificate{client}},
		AnonymousClient: &tls.Config{RootCAs: roots, ServerName: "localhost"},
	}
	c.CAFile, _ = save(t, ca)
	c.ServerCertFile, c.ServerKeyFile = save(t, server)
	c.ClientCertFile, c.ClientKeyFile = save(t, client)
	return c
}

// issue signs a certificate with ca or, if that is nil, with the certificate's own key.
func issue(t testing.TB, ca *tls.Certificate, template *x509.Certificate) tls.Certificate {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	if ca == nil {
		ca = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Leaf, key.Public(), ca.PrivateKey)
	must(t, err)
	leaf, err := x509.ParseCertificate(der)
	must(t, err)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}

func save(t testing.TB, cert tls.Certificate) (certFile, keyFile string) {
	t.Helper()
	key, err := x509.MarshalPKCS8PrivateKey(cert.PrivateKey)
	must(t, err)
	dir := t.TempDir()
	certFile, keyFile = filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem")
	must(t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Leaf.Raw}), 0o600))
	must(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	return certFile, keyFile
}
