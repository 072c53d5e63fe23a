package proxy_test

import (
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestARequestPastALimitIsRefusedAtItsHeader(t *testing.T) {
	p, _ := relay(t, "limits: {request_size: 1MB, arguments: 100, inline_length: 1kB}")
	other := p.Dial()
	for input, want := range map[string]string{
		"*2\r\n$4\r\nECHO\r\n$2000000\r\n": "-ERR cacheproxy: the request is past limits.request_size (1048576)",
		"*1\r\n$9223372036854775807\r\nab": "-ERR cacheproxy: the request is past limits.request_size (1048576)",
		"*101\r\n":                         "-ERR cacheproxy: the request is past limits.arguments (100)",
		strings.Repeat("x", 2000):          "-ERR Protocol error: too big inline request",
	} {
		c := p.Dial()
		c.SendRaw(input)
		c.Expect(want, proxytest.Closed)
		other.Must("PING", "PONG")
	}
}

func TestRequestsAreSmallUntilAClientLogsIn(t *testing.T) {
	p, _ := relay(t, "", "--requirepass", "pw")
	large := "SET k " + strings.Repeat("v", 20_000)
	for _, command := range []string{large, "MGET 1 2 3 4 5 6 7 8 9 10"} {
		c := p.Dial()
		c.Pipeline(command)
		c.Expect("-ERR cacheproxy: before it logs in*", proxytest.Closed)
	}
	c := p.Dial()
	c.Pipeline("AUTH pw", large)
	c.Expect("OK", "OK")

	open, _ := relay(t, "")
	open.Dial().Must(large, "OK")
}

func TestALengthHeaderReservesNoMemory(t *testing.T) {
	p, _ := relay(t, "")
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for _, header := range []string{"*2\r\n$4\r\nECHO\r\n$500000000\r\nab", "*2000000000\r\n$4\r\nECHO\r\n"} {
		c := p.Dial()
		c.SendRaw("PING\r\n" + header)
		c.Expect("PONG")
	}
	runtime.ReadMemStats(&after)
	if grown := after.TotalAlloc - before.TotalAlloc; grown > 100<<20 {
		t.Errorf("%d bytes were allocated", grown)
	}
}

func TestARequestPastRedissOwnLimitHarmsOnlyItsSender(t *testing.T) {
	p, _ := relay(t, "", "--proto-max-bulk-len", "1mb")
	c, other := p.Dial(), p.Dial()
	other.Must("PING", "PONG")
	c.Must("SET k "+strings.Repeat("v", 2<<20), "-ERR *")
	other.Must("PING", "PONG")
}

func TestAReplyPastALimitBecomesAnError(t *testing.T) {
	p, server := relay(t, "limits: {reply_nesting: 20, client_buffer: 1MB}")
	proxytest.Dial(t, server.Addr).Must("SETRANGE large 5000000 x", "5000001")
	c := p.Dial()
	c.Send("EVAL", "local t = {} for i = 1, 30 do t = {t, i} end return t", "0")
	c.Pipeline("GET large", "PING")
	c.Expect("-ERR cacheproxy: the reply is past limits.reply_nesting (20)", "-ERR cacheproxy: the reply is past limits.client_buffer (1048576)", "PONG")
}

func TestTooManyClients(t *testing.T) {
	p, _ := relay(t, "limits: {clients: 2}")
	first, second := p.Dial(), p.Dial()
	first.Must("PING", "PONG")
	second.Must("PING", "PONG")
	third := p.Dial()
	third.Pipeline("PING")
	third.Expect("-ERR cacheproxy: max number of clients reached*", proxytest.Closed)
	_ = first.Close()
	testenv.Eventually(t, "there is room", func() bool { return p.Metric("cacheproxy_clients") == 1 })
	p.Dial().Must("PING", "PONG")
}

func TestAClientThatNeverReadsIsCutOff_twemproxy203(t *testing.T) {
	for limit, settings := range map[string]string{"client_buffer": "client_buffer: 20MB", "total_buffer": "client_buffer: 30MB, total_buffer: 30MB"} {
		t.Run(limit, func(t *testing.T) {
			server := testenv.NewRedis(t)
			p := proxytest.Start(t, "redis: {url: 'redis://"+testenv.NewLink(t, server.Addr).Addr+"'}\nlimits: {"+settings+"}")
			other := p.Dial()
			other.Must("SETRANGE k 1048575 x", "1048576")
			if limit == "total_buffer" {
				// It holds less, and so is spared.
				other.SendRaw("*2\r\n$6\r\nSTRLEN\r\n$10000000\r\n" + strings.Repeat("k", 10_000_000))
				defer other.Expect("0")
				defer other.SendRaw("\r\n")
				other = p.Dial()
			}
			p.Dial().SendRaw(strings.Repeat("GET k\r\n", 10_000))
			testenv.Eventually(t, "the client is cut off", func() bool {
				other.Must("PING", "PONG")
				if held := p.Metric("cacheproxy_buffered_bytes"); held > 35<<20 {
					t.Errorf("%d bytes are buffered", held)
				}
				return p.Metric(`cacheproxy_limit_exceeded_total{limit="`+limit) == 1
			})
			other.Must("PING", "PONG")
			if sent := info(t, server, "keyspace_hits"); sent > 200 {
				t.Errorf("Redis was asked for the value %d times", sent)
			}
		})
	}
}

func TestUnfinishedRequestsCountAgainstTheTotal(t *testing.T) {
	p, _ := relay(t, "limits: {request_size: 2MB, client_buffer: 2MB, total_buffer: 2MB}")
	hoard := func(size int) *proxytest.Conn {
		c := p.Dial()
		c.SendRaw("*2\r\n$6\r\nSTRLEN\r\n$1900000\r\n" + strings.Repeat("k", size))
		return c
	}
	larger := hoard(1_500_000)
	testenv.Eventually(t, "it is buffered", func() bool { return p.Metric("cacheproxy_buffered_bytes") > 1_400_000 })
	smaller := hoard(900_000)
	larger.Expect("-ERR cacheproxy: the request is past limits.total_buffer*", proxytest.Closed)
	smaller.SendRaw(strings.Repeat("k", 1_000_000) + "\r\n")
	smaller.Expect("0")
	testenv.Eventually(t, "nothing is buffered", func() bool { return p.Metric("cacheproxy_buffered_bytes") == 0 })
}

func TestLargeRepliesNarrowTheNextPipeline(t *testing.T) {
	server := testenv.NewRedis(t)
	link := testenv.NewLink(t, server.Addr)
	c := proxytest.Start(t, "redis: {url: 'redis://"+link.Addr+"'}").Dial()
	for range 200 {
		c.Must("SETRANGE k 4000000 x", "4000001")
	}
	c.Do("GET k")
	release := link.HoldReplies()
	c.Pipeline(slices.Repeat([]string{"STRLEN k"}, 40)...)
	link.AwaitHeld("4000001")
	if sent := info(t, server, "keyspace_hits"); sent > 4 {
		t.Errorf("%d commands were sent at once", sent-1)
	}
	release()
	c.Expect(slices.Repeat([]string{"4000001"}, 40)...)
}
