// Package clients holds the tests that drive real client libraries through the proxy.
// It is a module of its own, so that programs that embed the proxy do not depend on those libraries.
// The Node, PHP, Python and Ruby programs are in testdata. CACHEPROXY_PYTHON names the Python,
// by default the system's /usr/bin/python3.
package clients
