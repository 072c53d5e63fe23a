package proxytest

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

const configVariable = "CACHEPROXY_TEST_CONFIG"

// Main is the TestMain of a package that uses StartProcess, EachTopology or a database:
//
//	func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }
func Main(m *testing.M) int {
	// With four threads, each user has two shared connections, as on a machine with five cores.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 4))
	yaml, isProxy := os.LookupEnv(configVariable)
	if !isProxy {
		defer sentinels.close()
		defer clusters.close()
		return testenv.Main(m)
	}
	fmt.Fprintln(os.Stderr, serveInherited(yaml))
	return 1
}

func serveInherited(yaml string) error {
	cfg, err := policy.Parse("test.yaml", []byte(yaml))
	if err != nil {
		return err
	}
	listener, err := net.FileListener(os.NewFile(3, "listener"))
	if err != nil {
		return err
	}
	p, err := proxy.New(cfg, proxy.Options{Logger: slog.New(slog.NewTextHandler(os.Stderr, nil))})
	if err != nil {
		return err
	}
	go func() {
		// The pipe closes when the test's process ends, however it does.
		_, _ = io.Copy(io.Discard, os.Stdin)
		_ = p.Shutdown(context.Background())
	}()
	return p.Serve(listener)
}

// Process is a proxy that a test can kill.
type Process struct {
	Addr string
	cmd  *exec.Cmd
}

// StartProcess runs a proxy as a second copy of the test's program, until Kill or the end of the test.
func StartProcess(t testing.TB, yaml string) *Process {
	t.Helper()
	Config(t, yaml)
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(err)
	defer listener.Close()
	socket, err := listener.File()
	must(err)
	defer socket.Close()
	program, err := os.Executable()
	must(err)

	p := &Process{Addr: listener.Addr().String(), cmd: exec.Command(program)}
	p.cmd.Env = append(os.Environ(), configVariable+"="+yaml)
	p.cmd.ExtraFiles, p.cmd.Stderr = []*os.File{socket}, newLog(t)
	_, err = p.cmd.StdinPipe()
	must(err)
	must(testenv.Spawn(p.cmd))
	t.Cleanup(p.Kill)
	return p
}

// Kill ends the proxy as a crash would, and waits until it is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}
