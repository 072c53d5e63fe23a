package shape

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestShapes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	token := func() string { return fmt.Sprintf("%016xz%016x", random.Uint64(), random.Uint64()) }
	secret := token()
	for want, name := range map[Shape]func(i int) string{
		"user:<int>:orders":                       func(i int) string { return fmt.Sprintf("user:%d:orders", i) },
		":1:product_<int>":                        func(i int) string { return fmt.Sprint(":1:product_", i) },
		"shop:1:<text>":                           func(int) string { return "shop:1:" + token() },
		"books::<uuid>":                           func(i int) string { return fmt.Sprintf("books::%08x-0000-4000-8000-00000000000a", i) },
		"laravel_database_cache_<text>":           func(int) string { return "laravel_database_cache_" + token() },
		"aB3+xYz9Qw:<text>":                       func(int) string { return "aB3+xYz9Qw:" + token() },
		"views/products/<text>":                   func(i int) string { return fmt.Sprintf("views/products/%d-20240101", i) },
		"{user:<int>}:name":                       func(i int) string { return fmt.Sprintf("{user:%d}:name", i) },
		"用户:<int>":                                func(i int) string { return fmt.Sprint("用户:", i) },
		"cart:<text>:<int>":                       func(i int) string { return fmt.Sprintf("cart:%s:%d", secret, i) },
		"mail:<text>:<int>":                       func(i int) string { return fmt.Sprintf("mail:ann.lee@example.com:%d", i) },
		"<text>:<int>":                            func(i int) string { return fmt.Sprintf("a\n#$HOME\xff:%d", i) },
		Shape(strings.Repeat(":", 16)) + "<text>": func(i int) string { return fmt.Sprint(strings.Repeat(":", 200), i) },
	} {
		learned := Shapes{}
		for i := range ManyKeys {
			learned[name(i)] = ""
		}
		learned.Learn()
		for key, got := range learned {
			if got != want {
				t.Errorf("%q has the shape %s, want %s", key, got, want)
			}
		}
	}
}

func TestKeysHashAlikeIfOnlyTheirVaryingPartsDiffer(t *testing.T) {
	families := [][]string{
		{"user:1", "user:987654321", "user:0f3a9c", "user:7-20240101", "user:ann@example.com"},
		{"user:1:orders", "user:22:orders"},
		{"user:1:lock", "user:22:lock"},
		{"user:01234567-89ab-4000-8000-00000000000a", "user:abcdefab-89ab-4000-8000-00000000000b", "user:" + strings.Repeat("aZ", 20), "user:" + strings.Repeat("a1", 20)},
		{"item1", "item22"},
		{"order1", "order22"},
		{":1:product_7", ":2:product_88"},
		{":1:category_7"},
		{":1:views.cache_page..GET.0cc175b9c0f1b6a831c399e269772661.en-us", ":1:views.cache_page..GET.d41d8cd98f00b204e9800998ecf8427e.de"},
		{"{user:1}:name", "{user:2}:name"},
		{"用户:1", "用户:2"},
		{"商品:1"},
		{"page:home"},
		{"page:about"},
		{""},
		{strings.Repeat("a:", 1000) + "x", strings.Repeat("a:", 2000) + "y"},
	}
	seen := map[uint64]string{}
	for _, keys := range families {
		hash := Hash([]byte(keys[0]))
		if other, ok := seen[hash]; ok {
			t.Errorf("%q has the shape of %q", keys[0], other)
		}
		seen[hash] = keys[0]
		for _, key := range keys[1:] {
			if Hash([]byte(key)) != hash {
				t.Errorf("%q has not the shape of %q", key, keys[0])
			}
		}
	}
}

func TestHashAllocatesNothing(t *testing.T) {
	key := []byte("shop:user_42:orders/0cc175b9c0f1b6a831c399e269772661")
	if allocations := testing.AllocsPerRun(100, func() { Hash(key) }); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}
