package script_test

import (
	"bytes"
	"context"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// serverless is a connection to a Redis that refuses TIME in scripts, and scripts with no key, as ElastiCache Serverless does.
type serverless struct{ net.Conn }

func (c serverless) Write(b []byte) (int, error) {
	// No script may call SAVE, and a negative number of keys is an error.
	b = bytes.ReplaceAll(b, []byte("'TIME'"), []byte("'SAVE'"))
	_, err := c.Conn.Write(bytes.ReplaceAll(b, []byte("\n\r\n$1\r\n0\r\n"), []byte("\n\r\n$2\r\n-1\r\n")))
	return len(b), err
}

func dialServerless(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	return serverless{conn}, err
}

func TestAServerThatRefusesTIMEInScriptsAndScriptsWithNoKey_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	cfg := proxytest.Config(t, store.Config+`rules:
  - {prefix: "lock:", lock: {}}
  - {prefix: "sliding:", limit: {rate: 2, per: 1h}}
  - {prefix: "bucket:", limit: {algorithm: bucket, rate: 2, per: 1h}}`)
	options := proxy.Options{Dial: dialServerless, Instance: "one"}
	for _, finding := range proxy.Check(t.Context(), cfg, options) {
		if finding.Err != nil {
			t.Errorf("check finds %s: %v", finding.Name, finding.Err)
		}
	}
	p, err := proxy.New(cfg, options)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = p.Shutdown(t.Context()) }()
	listener, err := proxy.Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = p.Serve(listener) }()
	c := proxytest.Dial(t, listener.Addr().String())

	before := store.Direct.Time(t.Context()).Val().Add(-time.Second)
	reply := c.Do("LOCK.ACQUIRE lock:1 a PX 600000")
	token, _ := strconv.ParseInt(reply, 10, 64)
	if at := time.UnixMicro(token); at.Before(before) || at.After(store.Direct.Time(t.Context()).Val()) {
		t.Errorf("the token is %s, which is not Redis's time", reply)
	}
	c.Pipeline("LOCK.ACQUIRE lock:1 b", "LOCK.EXTEND lock:1 a PX 7200000", "TTL lock:1", "LOCK.RELEASE lock:1 a", "LOCK.RELEASE lock:1 a", "EXISTS lock:1")
	c.Expect("nil", "1", "7*", "1", "0", "0")
	c.Pipeline("SET lock:2 a", "LOCK.ACQUIRE lock:2 b", "TTL lock:2")
	c.Expect("OK", "nil", "-1")
	for _, take := range []string{"RATE.TAKE sliding:1", "RATE.TAKE bucket:1"} {
		c.Pipeline(take, take, take)
		c.Expect("[1 1 0]", "[1 0 0]", "[0 0 *]")
	}
	testenv.Eventually(t, "the proxy has listed itself", func() bool { return strings.Contains(c.Do("HVALS __cp:proxies"), `"one"`) })

	c.Must("LOCK.ACQUIRE lock:3 a PX 600000", "1*")
	store.OnPrimaries(t, "CONFIG SET maxmemory 1")
	c.Pipeline("LOCK.EXTEND lock:3 a", "LOCK.RELEASE lock:3 a", "LOCK.RELEASE lock:3 a", "LOCK.EXTEND lock:3 a", "LOCK.ACQUIRE lock:3 a")
	c.Expect("1", "1", "0", "0", "-OOM*")
}
