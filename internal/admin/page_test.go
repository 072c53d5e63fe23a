package admin_test

import (
	"bytes"
	"context"
	"html"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/testenv"
)

// render returns the status page as Chromium has it after three polls. beforePoll gets each poll's
// number, from 1, and reports whether the proxy answers it.
func render(t *testing.T, p *proxytest.Proxy, beforePoll func(n int) bool) string {
	t.Helper()
	chromium := testenv.Need(t, "chromium")
	var polls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/status.json" && !beforePoll(int(polls.Add(1))) {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		p.Admin().ServeHTTP(w, r)
	}))
	defer server.Close()

	// Not t.TempDir: Chromium's helpers may write there for a moment after it has gone.
	profile, err := os.MkdirTemp("", "cacheproxy-chromium-")
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(profile)
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
		"--disable-sync", "--user-data-dir=" + profile, "--enable-logging=stderr", "--virtual-time-budget=5000", "--dump-dom",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	var log bytes.Buffer
	browser := exec.CommandContext(ctx, chromium, append(args, server.URL)...)
	browser.Stderr, browser.WaitDelay = &log, 10*time.Second
	page, err := browser.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, &log)
	}
	for line := range strings.Lines(log.String()) {
		if strings.Contains(line, ":CONSOLE") {
			t.Errorf("the page complains: %s", line)
		}
	}
	return string(page)
}

func shows(t *testing.T, page string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(page, phrase) {
			t.Errorf("the page lacks %q:\n%s", phrase, page)
		}
	}
}

func TestThePageChartsRulesAndKeepsKeysText(t *testing.T) {
	const hostile, secret = "page:<img src=x onerror=alert(1)><script>alert(2)</script>", "session:swordfish"
	p := proxytest.Start(t, proxytest.On(testenv.NewRedis(t))+downSource(t)+`
rules:
  - prefix: "page:"
  - prefix: "<b>idle"
    invalidate_on: [{source: shop, table: users}]
`)
	client := p.Client()
	traffic := func(int) bool {
		client.Del(t.Context(), hostile)
		client.Get(t.Context(), hostile)
		client.Set(t.Context(), hostile, "v", time.Minute)
		for range 3 {
			client.Get(t.Context(), hostile)
			client.Get(t.Context(), secret)
		}
		return true
	}
	testenv.Eventually(t, "the keys to be hot", func() bool {
		_, status := p.Get("/status.json")
		return traffic(0) && strings.Contains(status, "hotKeys")
	})
	// However long Chromium takes to start, the keys must not cool.
	page := render(t, p, func(n int) bool {
		for began := time.Now(); n == 1 && time.Since(began) < time.Minute; time.Sleep(50 * time.Millisecond) {
			if _, status := p.Get("/status.json"); traffic(n) && strings.Count(status, `"rate"`) == 2 {
				break
			}
		}
		return traffic(n)
	})

	shows(t, page, html.EscapeString(hostile), "&lt;b&gt;idle", "&lt;text&gt;:&lt;text&gt;", "<b class=\"\">75%</b>", "No recent reads",
		"A source is failing", "refused", "shop: change feed")
	if charts := strings.Count(page, `class="stroke"`); charts != 3 {
		t.Errorf("%d charts have a line, want 3", charts)
	}
	for _, unwanted := range []string{"<img src=\"x\"", "<script>alert", "swordfish", "hunter2", "NaN", "undefined"} {
		if strings.Contains(page, unwanted) {
			t.Errorf("the page has %q", unwanted)
		}
	}
}

func TestThePageOfAnIdleRelayThatThenGoesAway(t *testing.T) {
	p := proxytest.Start(t, proxytest.On(testenv.NewRedis(t)))
	page := render(t, p, func(n int) bool { return n == 1 })
	shows(t, page, `class="card empty">There are no cache rules yet`, "No key has been used", "No sources", "The proxy does not answer")
}
