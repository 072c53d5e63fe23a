// Package admin serves the proxy's metrics and health over HTTP. It changes nothing.
package admin

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// checkTimeout is below the second that Kubernetes gives a probe by default.
const checkTimeout = 900 * time.Millisecond

// Check is the state of one thing that the proxy depends on.
type Check struct {
	Name string
	Err  error
}

// Handler serves /metrics, /healthz and /readyz.
func Handler(metrics prometheus.Gatherer, health func(context.Context) []Check) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { writeText(w, http.StatusOK, "ok\n") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), checkTimeout)
		defer cancel()
		status := http.StatusOK
		var report strings.Builder
		for _, check := range health(ctx) {
			state := "ok"
			if check.Err != nil {
				state, status = check.Err.Error(), http.StatusServiceUnavailable
			}
			fmt.Fprintf(&report, "%s: %s\n", check.Name, state)
		}
		writeText(w, status, report.String())
	})
	return mux
}

func writeText(w http.ResponseWriter, status int, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write([]byte(text))
}
