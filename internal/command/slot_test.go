package command_test

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

var keysWithBraces = rapid.SliceOf(rapid.OneOf(rapid.SampledFrom([]byte("{}{}a:@")), rapid.Byte()))

// Redis Cloud's standard hashing takes a tag up to the last }, even an empty one. It is tried from the first { and from the last.
func TestACompanionIsInItsKeysSlotWhenATagEndsAtTheLastBrace(t *testing.T) {
	redis := testenv.NewRedis(t, "--cluster-enabled", "yes").Client()
	for _, pattern := range []string{`(?s)\{(.*)\}`, `(?s).*\{(.*)\}`} {
		tagged := regexp.MustCompile(pattern)
		slot := func(name string) uint16 {
			if tag := tagged.FindStringSubmatch(name); tag != nil {
				name = tag[1]
			}
			var crc uint16
			for _, c := range []byte(name) {
				crc ^= uint16(c) << 8
				for range 8 {
					crc = crc<<1 ^ crc>>15*0x1021
				}
			}
			return crc % command.Slots
		}
		if got, want := slot("a{user}b"), redis.ClusterKeySlot(t.Context(), "user").Val(); int64(got) != want {
			t.Fatalf("the model gives slot %d, and Redis %d", got, want)
		}
		rapid.Check(t, func(rt *rapid.T) {
			key, kind := keysWithBraces.Draw(rt, "key"), rapid.StringMatching(`[a-zA-Z:]*`).Draw(rt, "kind")
			if name := command.Companion(kind, key); slot(name) != slot(string(key)) {
				rt.Fatalf("%q is in slot %d, and its key in %d", name, slot(name), slot(string(key)))
			}
		})
	}
}

func TestACompanionIsFoundByItsNameItsPrefixesAndItsGlob(t *testing.T) {
	redis := testenv.NewRedis(t).Client()
	rapid.Check(t, func(rt *rapid.T) {
		key := append([]byte("u:"), keysWithBraces.Draw(rt, "key")...)
		kind := rapid.SampledFrom([]string{"", "late", "stage:X"}).Draw(rt, "kind")
		for _, name := range []string{command.Companion(kind, key), command.CompanionV1(kind, key)} {
			if gotKind, gotKey, ok := command.CompanionOwner(name); !ok || gotKind != kind || string(gotKey) != string(key) {
				rt.Fatalf("%q gives %q, %q, %v", name, gotKind, gotKey, ok)
			}
			if !slices.ContainsFunc(command.CompanionPrefixes(kind), func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
				rt.Fatalf("%q has none of the prefixes", name)
			}
			redis.FlushAll(t.Context())
			redis.Set(t.Context(), name, "", 0)
			if len(redis.Keys(t.Context(), command.CompanionGlob("u:*")).Val()) != 1 {
				rt.Fatalf("the glob misses %q", name)
			}
		}
	})
}

// The companion holds the negative entry, so a write must end it, and another proxy's local copy of it.
func TestANegativeEntryEndsForAKeyWithAHashTag(t *testing.T) {
	var exists atomic.Bool
	loaders := proxytest.Loaders{"shop": backend.LoaderFunc(func(context.Context, backend.Request) (backend.Value, error) {
		if !exists.Load() {
			return backend.Value{}, backend.ErrNotFound
		}
		return backend.Value{Bytes: []byte("row")}, nil
	})}
	config := proxytest.Standalone(t).Config + `
sources: {shop: {custom: true}}
rules: [{prefix: "u:", params: "<id:text>", ttl: 1h, negative_ttl: 1h, local: 10m, load: {source: shop}}]`
	p, writer := proxytest.Start(t, config, loaders), proxytest.Start(t, config, loaders).Dial()
	reader := p.Dial()
	testenv.Eventually(t, "the nil is a local copy", func() bool {
		return reader.Do("GET u:{1}") == "nil" && p.Metric("cacheproxy_local_hits_total") > 0
	})
	exists.Store(true)
	writer.Must("DEL u:{1}", "0")
	testenv.Eventually(t, "the row is read", func() bool { return reader.Do("GET u:{1}") == "row" })
}
