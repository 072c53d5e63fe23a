package proxy_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"strings"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// A program can load keys from anywhere, by giving the proxy a Loader.
func ExampleNew() {
	store, err := miniredis.Run() // stands in for your Redis
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	cfg, err := policy.Parse("example.yaml", []byte(`
redis: {url: "redis://`+store.Addr()+`"}
sources:
  words: {custom: true}
rules:
  - prefix: "upper:"
    params: "<word:text>"
    ttl: 5m
    load: {source: words}
`))
	if err != nil {
		log.Panic(err)
	}
	upper := backend.LoaderFunc(func(_ context.Context, request backend.Request) (backend.Value, error) {
		fmt.Println("loading", request.Key)
		return backend.Value{Bytes: []byte(strings.ToUpper(request.Arg("word").Text))}, nil
	})
	p, err := proxy.New(cfg, proxy.Options{Loaders: map[string]backend.Loader{"words": upper}})
	if err != nil {
		log.Panic(err)
	}
	ctx := context.Background()
	defer func() { _ = p.Shutdown(ctx) }()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	go func() { _ = p.Serve(listener) }()

	client := redis.NewClient(&redis.Options{Addr: listener.Addr().String()})
	defer client.Close()
	fmt.Println(client.Get(ctx, "upper:hello").Val())
	fmt.Println(client.Get(ctx, "upper:hello").Val())
	// Output:
	// loading upper:hello
	// HELLO
	// HELLO
}
