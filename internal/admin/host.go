package admin

import (
	"net"
	"net/http"
	"net/url"
	"strings"
)

// foreignHost reports whether a request to a loopback admin address names some other host. That is how a
// web page in the operator's browser would come, having pointed its own domain at 127.0.0.1.
func foreignHost(address string, r *http.Request) bool {
	own, _, err := net.SplitHostPort(address)
	if ip := net.ParseIP(own); err == nil && (own == "" || ip != nil && !ip.IsLoopback()) {
		return false
	}
	// Whether a name stands for loopback shows in where the request arrived.
	if local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr); ok && !local.IP.IsLoopback() {
		return false
	}
	host := (&url.URL{Host: r.Host}).Hostname()
	return !strings.EqualFold(host, "localhost") && !strings.EqualFold(host, own) && !net.ParseIP(host).IsLoopback()
}
