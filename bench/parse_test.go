package main

import (
	"strings"
	"testing"
)

func TestParseBenchmark(t *testing.T) {
	const head = "WARNING: Could not fetch server CONFIG\n" +
		`"test","rps","avg_latency_ms","min_latency_ms","p50_latency_ms","p95_latency_ms","p99_latency_ms","max_latency_ms"` + "\n"
	got, err := parseBenchmark(head + `"SET k "a","b"","81234.50","0.400","0.100","0.250","0.750","2.000","9.000"` + "\n")
	if want := (sample{rate: 81234.5, p99: 0.002}); err != nil || got != want {
		t.Errorf("got %+v, %v", got, err)
	}
	for _, text := range []string{"", head, head + "Error: Server closed the connection\n"} {
		if got, err := parseBenchmark(text); err == nil {
			t.Errorf("%q gave %+v", text, got)
		}
	}
}

func TestParseInfo(t *testing.T) {
	const info = "# Stats\r\nkeyspace_hits:12\r\nkeyspace_misses:3\r\n"
	if got, err := parseInfo(info, "keyspace_hits"); err != nil || got != 12 {
		t.Errorf("got %g, %v", got, err)
	}
	if _, err := parseInfo(info, "hits"); err == nil {
		t.Error("a missing field was read")
	}
}

func TestParseMetric(t *testing.T) {
	const exposition = "# TYPE hits_total counter\nhits_total{rule=\"a b}\"} 2\nhits_total{rule=\"c\"} 1.5e+06\n"
	if got, err := parseMetric(strings.NewReader(exposition), "hits_total"); err != nil || got != 1_500_002 {
		t.Errorf("got %g, %v", got, err)
	}
	if _, err := parseMetric(strings.NewReader(exposition), "hits"); err == nil {
		t.Error("a missing metric was read")
	}
}

func TestParsePgbench(t *testing.T) {
	if got, err := parsePgbench("latency average = 2.5 ms\ntps = 20000.25 (without initial connection time)\n"); err != nil || got != 20000.25 {
		t.Errorf("got %g, %v", got, err)
	}
	if _, err := parsePgbench("pgbench: error: connection failed\n"); err == nil {
		t.Error("a failure gave a rate")
	}
}
