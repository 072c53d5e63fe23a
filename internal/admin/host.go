package admin

import (
	"net"
	"net/http"
	"net/url"
	"strings"
)

// foreignHost reports whether a request to a loopback admin address has another host in its Host header. This guards against DNS
// rebinding, in which a web page in the operator's browser points its own domain at 127.0.0.1.
func foreignHost(address string, r *http.Request) bool {
	own, _, err := net.SplitHostPort(address)
	if ip := net.ParseIP(own); err == nil && (own == "" || ip != nil && !ip.IsLoopback()) {
		return false
	}
	// The admin address may be a host name. The address at which the request arrived shows whether that name means loopback.
	if local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr); ok && !local.IP.IsLoopback() {
		return false
	}
	host := (&url.URL{Host: r.Host}).Hostname()
	return !strings.EqualFold(host, "localhost") && !strings.EqualFold(host, own) && !net.ParseIP(host).IsLoopback()
}
