package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goccy/go-yaml"
	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestDuringDrainDelayTheProxyServesButIsNotReady(t *testing.T) {
	t.Parallel()
	listen, admin := testenv.NewPort(t), testenv.NewPort(t)
	file := configFile(t, "admin: off\ndrain_delay: 1h\n"+proxytest.On(testenv.NewRedis(t)))
	p := start(t, "serve", "--config", file, "--listen", listen.Addr, "--admin", admin.Addr)
	p.awaits("msg=serving")
	if metrics := get(t, "http://"+admin.Addr+"/metrics"); !strings.Contains(metrics, `cacheproxy_build_info{version="`) {
		t.Error("no metric has the version")
	}
	p.signal(syscall.SIGTERM).awaits("msg=stopping")
	for path, want := range map[string]int{"/readyz": 503, "/readyz/redis": 503, "/healthz": 200} {
		response, err := http.Get("http://" + admin.Addr + path)
		if err != nil {
			t.Fatal(err)
		}
		if _ = response.Body.Close(); response.StatusCode != want {
			t.Errorf("%s gives %d, want %d", path, response.StatusCode, want)
		}
	}
	proxytest.Dial(t, listen.Addr).Must("SET a 1", "OK")
	p.signal(syscall.SIGTERM).exits(-1)
}

// fakeSystemd listens where systemd would, and returns a function that waits for the next notification.
func fakeSystemd(t *testing.T) (next func() string) {
	path := filepath.Join(t.TempDir(), "n")
	socket, err := net.ListenPacket("unixgram", path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = socket.Close() })
	t.Setenv("NOTIFY_SOCKET", path)
	return func() string {
		message := make([]byte, 1024)
		_ = socket.SetReadDeadline(time.Now().Add(time.Minute))
		n, _, err := socket.ReadFrom(message)
		if err != nil {
			t.Fatal(err)
		}
		return string(message[:n])
	}
}

func TestAnUpgradeUnderLoadFailsNoCall(t *testing.T) {
	t.Run("tcp, notifying systemd", func(t *testing.T) { upgradeUnderLoad(t, "tcp", testenv.NewPort(t).Addr, fakeSystemd(t)) })
	t.Run("unix", func(t *testing.T) {
		t.Parallel()
		path := filepath.Join(t.TempDir(), "s")
		upgradeUnderLoad(t, "unix", path, nil)
		if _, err := os.Stat(path); err == nil {
			t.Error("the last process has left its socket behind")
		}
	})
}

func upgradeUnderLoad(t *testing.T, network, address string, notified func() string) {
	server := testenv.NewRedis(t)
	good := fmt.Sprintf("listen: %q\nadmin: %s\n%s", strings.TrimPrefix(network+":"+address, "tcp:"), testenv.NewPort(t).Addr, proxytest.On(server))
	file, pidFile := configFile(t, good), filepath.Join(t.TempDir(), "pid")
	p := start(t, "serve", "--config", file, "--pid-file", pidFile)
	p.awaits("msg=serving")
	serving := func() int {
		text, _ := os.ReadFile(pidFile)
		pid, err := strconv.Atoi(string(text))
		if err != nil {
			t.Fatal(err)
		}
		return pid
	}
	expect := func(pattern string) {
		t.Helper()
		if notified != nil {
			if got := notified(); !proxytest.Matches(got, pattern) {
				t.Errorf("systemd was told %q, want %q", got, pattern)
			}
		}
	}
	old := serving()
	expect(fmt.Sprintf("MAINPID=%d\n*READY=1", old))

	var calls atomic.Int64
	var load sync.WaitGroup
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer load.Wait()
	defer stop()
	pooled := redis.NewClient(&redis.Options{Network: network, Addr: address, ReadTimeout: time.Minute})
	defer pooled.Close()
	connectAndCall := func() error {
		once := redis.NewClient(&redis.Options{Network: network, Addr: address, MaxRetries: -1, DialerRetries: 1, ReadTimeout: time.Minute})
		defer once.Close()
		return once.Incr(t.Context(), "calls").Err()
	}
	pooledCall := func() error { return pooled.Incr(t.Context(), "calls").Err() }
	for _, call := range []func() error{connectAndCall, connectAndCall, pooledCall, pooledCall} {
		load.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
				if err := call(); err != nil {
					t.Errorf("a call failed: %v", err)
					return
				}
				calls.Add(1)
			}
		})
	}

	holder := redis.NewClient(&redis.Options{Network: network, Addr: address, ReadTimeout: time.Minute})
	defer holder.Close()
	if err := holder.Do(t.Context(), "LOCK.ACQUIRE", "k", "a", "WATCHDOG").Err(); err != nil {
		t.Fatal(err)
	}

	write(t, file, "rules: 5")
	p.signal(syscall.SIGUSR2).awaits("the upgrade failed")
	write(t, file, good)
	p.signal(syscall.SIGUSR2).awaits("handed over")
	successor := serving()
	terminate := sync.OnceFunc(func() { _ = syscall.Kill(successor, syscall.SIGTERM) })
	// Wait reaps the old process, and returns once the new one has closed the output that it inherited.
	var exited sync.WaitGroup
	exited.Go(func() {
		if err := p.cmd.Wait(); err != nil {
			t.Errorf("the old process: %v", err)
		}
	})
	defer exited.Wait()
	defer terminate()
	expect(fmt.Sprintf("MAINPID=%d\n*READY=1", successor))
	testenv.Eventually(t, "the old process to exit", func() bool { return syscall.Kill(old, 0) != nil })
	if left := server.Client().PTTL(t.Context(), "k").Val(); left < time.Minute {
		t.Errorf("a watched lock lapses in %v, with nobody to renew it", left)
	}
	if freed, err := holder.Do(t.Context(), "LOCK.RELEASE", "k", "a").Bool(); !freed {
		t.Errorf("the holder cannot release its lock through the new process: %v", err)
	}
	before := calls.Load()
	testenv.Eventually(t, "calls to the new process alone", func() bool { return calls.Load() > before+50 })
	stop()
	load.Wait()
	if counted, _ := server.Client().Get(t.Context(), "calls").Int64(); counted != calls.Load() {
		t.Errorf("%d calls were answered, and Redis ran %d", calls.Load(), counted)
	}
	t.Logf("%d calls", calls.Load())
	terminate()
	expect("STOPPING=1*")
}

func TestTheKubernetesExampleHoldsASoundConfiguration(t *testing.T) {
	text, err := os.ReadFile("../../deploy/kubernetes/sidecar.yaml")
	if err != nil {
		t.Fatal(err)
	}
	var configMap struct{ Data map[string]string }
	if err := yaml.Unmarshal(text, &configMap); err != nil {
		t.Fatal(err)
	}
	t.Setenv("REDIS_URL", "redis://redis:6379")
	if cfg := proxytest.Config(t, configMap.Data["config.yaml"]); cfg.Admin != "0.0.0.0:9380" {
		t.Errorf("the kubelet cannot probe %s", cfg.Admin)
	}
}
