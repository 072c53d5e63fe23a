package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/policy"
)

// adminFlag names a running proxy, for the commands that ask one.
type adminFlag struct {
	Admin string `default:"127.0.0.1:9380" env:"CACHEPROXY_ADMIN" placeholder:"ADDR" help:"The admin address of a running proxy. By default 127.0.0.1:9380."`
}

// get returns a page of the admin address. Any status but 200 is an error.
func (a adminFlag) get(ctx context.Context, path string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	// --admin may also be a URL, as copied from a browser that shows the status page.
	base := strings.TrimRight(a.Admin, "/")
	if !strings.Contains(base, "://") {
		base = "http://" + base
	}
	shown := policy.Redact(base)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, base+path, nil)
	if err != nil {
		return "", fmt.Errorf("--admin: %s is not an address: write host:port, such as 127.0.0.1:9380", shown)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", fmt.Errorf("no proxy answers at %s: give --admin the setting admin of a running one, not its listen (%w)", shown, err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, 16<<20))
	if err != nil {
		return "", fmt.Errorf("reading from %s: %w", shown, err)
	}
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s%s answered %s: %.1000q", shown, path, response.Status, strings.TrimSpace(string(body)))
	}
	return string(body), nil
}
