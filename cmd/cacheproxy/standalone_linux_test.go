package main

import (
	"crypto/x509"
	"os"
	"os/exec"
	"testing"
)

func TestRootCertificatesNeedNoSystemFiles(t *testing.T) {
	t.Parallel()
	// A process reads the system's roots once, so this test runs again in one that finds none.
	if os.Getenv("SSL_CERT_FILE") != os.DevNull {
		again := &program{t: t, cmd: exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")}
		again.cmd.Env = append(os.Environ(), "SSL_CERT_FILE="+os.DevNull, "SSL_CERT_DIR="+t.TempDir())
		again.run()
		again.exits(0)
		return
	}
	if roots, err := x509.SystemCertPool(); err != nil || roots.Equal(x509.NewCertPool()) {
		t.Fatalf("there are no roots (%v)", err)
	}
}
