package backend_test

import (
	"context"
	"errors"
	"fmt"
	"net/url"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/postgres"
	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// This loader serves the source "prices" of the following configuration. The example of proxy.New goes on to run a proxy.
//
//	sources:
//	  prices: {custom: true, max_concurrent: 4, timeout: 1s}
//	rules:
//	  - {prefix: "price:", params: "<sku:text>", ttl: 1m, load: {source: prices}}
func ExampleLoader() {
	catalog := map[string]string{"mug": "4.50"}
	prices := backend.LoaderFunc(func(_ context.Context, req backend.Request) (backend.Value, error) {
		sku := req.Arg("sku").Text
		if len(sku) > 8 {
			return backend.Value{}, backend.Reject(errors.New("the SKU is too long")) // The key is to blame, not the source.
		}
		price, known := catalog[sku]
		if !known {
			return backend.Value{}, backend.ErrNotFound
		}
		return backend.Value{Bytes: []byte(price)}, nil
	})
	options := proxy.Options{Loaders: map[string]backend.Loader{"prices": prices}} // for proxy.New and proxy.Check

	// The proxy makes such a call for each key that is not cached.
	for _, sku := range []string{"mug", "jug", "much-too-long"} {
		req := backend.Request{Key: "price:" + sku, Args: []policy.Arg{{Name: "sku", Type: policy.Text, Text: sku}}}
		value, err := options.Loaders["prices"].Load(context.Background(), req)
		fmt.Printf("%s: %q, %v\n", req.Key, value.Bytes, err)
	}
	// Output:
	// price:mug: "4.50", <nil>
	// price:jug: "", not found
	// price:much-too-long: "", the SKU is too long
}

// withToken is the PostgreSQL driver, with a new password for each connection.
// A feed makes its own connections, so a source with invalidate_on would need Feed overridden too.
type withToken struct {
	postgres.Driver
	token func(context.Context) (string, error)
}

func (d withToken) Dialer(source *policy.Source) (backend.Dialer, error) {
	address, err := url.Parse(source.URL)
	if err != nil {
		return nil, errors.New("the URL is not valid") // The error of net/url would quote the URL.
	}
	return func(ctx context.Context) (backend.Conn, error) {
		token, err := d.token(ctx)
		if err != nil {
			return nil, err
		}
		current, withPassword := *source, *address
		withPassword.User = url.UserPassword(address.User.Username(), token)
		current.URL = withPassword.String()
		dial, err := d.Driver.Dialer(&current)
		if err != nil {
			return nil, err
		}
		return dial(ctx)
	}, nil
}

// This driver wraps the built-in one, to log in with a token that expires.
func ExampleDriver() {
	driver := withToken{token: func(context.Context) (string, error) { return "", errors.New("the token service is down") }}
	options := proxy.Options{Drivers: map[policy.Driver]backend.Driver{policy.Postgres: driver}} // for proxy.New and proxy.Check

	// The proxy asks for a dialer at each start and reload, and calls it for each connection.
	dial, err := options.Drivers[policy.Postgres].Dialer(&policy.Source{URL: "postgres://app@localhost/shop"})
	if err == nil {
		_, err = dial(context.Background())
	}
	fmt.Println(err)
	// Output: the token service is down
}
