// Package admin serves the admin address over HTTP: the status page, metrics, probes and suggested rules. It changes nothing.
package admin

import (
	"context"
	"embed"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/internal/status"
	"github.com/cacheproxy/cacheproxy/internal/suggest"
	"github.com/cacheproxy/cacheproxy/policy"
)

// checkTimeout is below the second that Kubernetes gives a probe by default.
const checkTimeout = 900 * time.Millisecond

// contentPolicy lets the page load its own files and nothing else, and lets no script turn text into markup.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

//go:embed page
var files embed.FS

// Proxy is what the handler reports on.
type Proxy struct {
	Address string // the setting admin
	Config  func() *policy.Config
	Metrics prometheus.Gatherer
	// Health checks everything, and Relaying only what a command under no rule needs.
	Health, Relaying func(context.Context) []feature.Check
	Status           *status.Monitor
	Sampler          *sample.Sampler // nil if there is none
}

// Handler serves the admin address.
func Handler(p Proxy) http.Handler {
	page, _ := fs.Sub(files, "page")
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServerFS(page))
	mux.HandleFunc("GET /status.json", p.serveStatus)
	mux.HandleFunc("GET /suggest", p.serveSuggestion)
	mux.Handle("GET /metrics", promhttp.HandlerFor(p.Metrics, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { writeText(w, http.StatusOK, "ok\n") })
	mux.Handle("GET /readyz", readiness(p.Health))
	mux.Handle("GET /readyz/redis", readiness(p.Relaying))

	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", contentPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		if foreignHost(p.Address, r) {
			writeText(w, http.StatusForbidden, "The admin address is on loopback, so it answers only to localhost or a loopback address in the Host header.\n")
			return
		}
		mux.ServeHTTP(w, r)
	})
}

func readiness(checks func(context.Context) []feature.Check) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), checkTimeout)
		defer cancel()
		code := http.StatusOK
		var report strings.Builder
		for _, check := range checks(ctx) {
			state := "ok"
			if check.Err != nil {
				state, code = check.Err.Error(), http.StatusServiceUnavailable
			}
			fmt.Fprintf(&report, "%s: %s\n", check.Name, state)
		}
		writeText(w, code, report.String())
	}
}

func (p Proxy) serveStatus(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(p.Status.Report(r.URL.Query()["chart"]))
}

func (p Proxy) serveSuggestion(w http.ResponseWriter, _ *http.Request) {
	if p.Sampler == nil {
		writeText(w, http.StatusNotFound, "This proxy samples nothing, since its setting admin is off.\n")
		return
	}
	cfg := p.Config()
	writeText(w, http.StatusOK, suggest.Rules(p.Sampler.Report(cfg), cfg))
}

func writeText(w http.ResponseWriter, code int, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.WriteHeader(code)
	_, _ = w.Write([]byte(text))
}
