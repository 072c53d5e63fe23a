package admin_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestMain(m *testing.M) {
	code := proxytest.Main(m)
	chromium.close()
	os.Exit(code)
}

// downSource is a source named shop that refuses connections.
func downSource(t *testing.T) string {
	return fmt.Sprintf("sources: {shop: {url: 'postgres://app:hunter2@%s/shop'}}\n", testenv.NewPort(t).Addr)
}

func TestADatabaseOutageLeavesTheProxyReadyForRedis(t *testing.T) {
	server := testenv.NewRedis(t)
	p := proxytest.Start(t, proxytest.On(server)+downSource(t))
	becomes := func(path string, want int, report string) {
		t.Helper()
		testenv.Eventually(t, fmt.Sprintf("%s to answer %d %s", path, want, report), func() bool {
			status, body := p.Get(path)
			return status == want && proxytest.Matches(body, report)
		})
	}
	becomes("/readyz", http.StatusServiceUnavailable, "redis: ok\nsource shop: *refused*")
	becomes("/readyz/redis", http.StatusOK, "redis: ok\n")
	server.Kill()
	becomes("/readyz/redis", http.StatusServiceUnavailable, "redis: *")
	server.Start()
	becomes("/readyz/redis", http.StatusOK, "redis: ok\n")
	_ = p.Shutdown(context.Background())
	becomes("/readyz/redis", http.StatusServiceUnavailable, "proxy: *shut down\n")
	becomes("/healthz", http.StatusOK, "ok\n")
}

func TestAProbeDoesNotWaitForASilentCluster(t *testing.T) {
	link := testenv.NewLink(t, testenv.NewRedis(t).Addr)
	defer link.HoldReplies()()
	p := proxytest.Start(t, fmt.Sprintf("redis: {timeout: 1m, cluster: {addrs: [%q]}}\n", link.Addr))
	if status, body := p.Get("/readyz/redis"); status != http.StatusServiceUnavailable || !strings.Contains(body, "no answer") {
		t.Errorf("%d: %s", status, body)
	}
}

func TestAForeignHostIsRefusedOnLoopback(t *testing.T) {
	redis := proxytest.On(testenv.NewRedis(t))
	for address, guarded := range map[string]bool{"127.0.0.1:9380": true, "[::1]:9380": true, "localhost:9380": true, "0.0.0.0:9380": false, ":9380": false} {
		handler := proxytest.Start(t, redis+fmt.Sprintf("admin: %q\n", address)).Admin()
		for host, foreign := range map[string]bool{
			"127.0.0.1:9380": false, "LocalHost:8000": false, "[::1]:9380": false, "localhost": false,
			"shop.example:9380": true, "localhost.example": true, "127.0.0.1.example": true,
		} {
			for _, path := range []string{"/", "/status.json", "/suggest", "/metrics"} {
				request, response := httptest.NewRequest(http.MethodGet, path, nil), httptest.NewRecorder()
				request.Host = host
				handler.ServeHTTP(response, request)
				if want := map[bool]int{true: http.StatusForbidden, false: http.StatusOK}[guarded && foreign]; response.Code != want {
					t.Errorf("on %s, %s%s gives %d, want %d", address, host, path, response.Code, want)
				}
			}
		}
	}
}

func TestTheAdminAddressOnlyReadsAndLoadsNothingFromOutside(t *testing.T) {
	handler := proxytest.Start(t, proxytest.On(testenv.NewRedis(t))).Admin()
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(http.MethodPost, "http://localhost/", nil))
	if response.Code != http.StatusMethodNotAllowed {
		t.Errorf("POST gives %d", response.Code)
	}
	if policy := response.Header().Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
		t.Errorf("the policy is %q", policy)
	}
}
