// Package clienttest holds the tests that drive real client libraries through the proxy.
// The Node and Python programs are in testdata. CACHEPROXY_PYTHON names the interpreter,
// by default the system's /usr/bin/python3.
package clienttest
