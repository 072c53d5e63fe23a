package clients

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// tour is what every library must report. The pipeline and the transaction are INCR n, a read-through GET, INCR n.
const tour = `handshake PONG
pipeline 1 Ada 2
transaction 3 Grace 4
script 14
subscription hello
read-through Edsger nil`

const addLua = "return redis.call('INCRBY', KEYS[1], ARGV[1])"

// startShop runs a proxy that reads user:<id> through from SQLite.
func startShop(t *testing.T) (*proxytest.Proxy, *testenv.Database) {
	db := testenv.NewSQLite(t)
	db.Exec(t, "CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT); INSERT INTO users VALUES (1, 'Ada'), (2, 'Grace'), (3, 'Edsger')")
	return proxytest.Start(t, proxytest.On(testenv.NewRedis(t))+fmt.Sprintf(`
sources: {shop: {url: %q}}
rules:
  - prefix: "user:"
    params: "<id:int>"
    ttl: 1h
    load: {source: shop, query: "SELECT name FROM users WHERE id = :id", as: raw}
`, db.URL)), db
}

func TestEachLibraryAtItsDefaults(t *testing.T) {
	t.Parallel()
	for name, take := range map[string]func(*testing.T, string) string{
		"go-redis":   goTour(newGoRedis),
		"rueidis":    goTour(newRueidis),
		"redis-py":   python("tour.py").output,
		"ioredis":    node("tour.js", "ioredis").output,
		"node-redis": node("tour.js", "node-redis").output,
	} {
		t.Run(name, func(t *testing.T) {
			p, _ := startShop(t)
			equal(t, "the tour", take(t, p.Addr), tour)
			equal(t, "loads", p.Metric("cacheproxy_loads_total"), 4)
		})
	}
}

func TestBullMQRunsAJob(t *testing.T) {
	t.Parallel()
	p, _ := startShop(t)
	equal(t, "the job", node("job.js").output(t, p.Addr), "42 completed")
}

// goLibrary is the calls of one Go library. A command is a line of words; a reply is as show writes it.
type goLibrary struct {
	do                    func(command string) string
	pipeline, transaction func(commands ...string) []string
	script                func(key, n string) string
	subscribe             func(channel string) (next func() string)
}

func goTour(connect func(*testing.T, string) goLibrary) func(*testing.T, string) string {
	return func(t *testing.T, addr string) string {
		library := connect(t, addr)
		var lines []string
		report := func(step string, results ...string) { lines = append(lines, step+" "+strings.Join(results, " ")) }
		report("handshake", library.do("PING"))
		report("pipeline", library.pipeline("INCR n", "GET user:1", "INCR n")...)
		report("transaction", library.transaction("INCR n", "GET user:2", "INCR n")...)
		report("script", library.script("n", "10"))
		next := library.subscribe("news")
		testenv.Eventually(t, "a subscriber", func() bool { return library.do("PUBLISH news hello") == "1" })
		report("subscription", next())
		report("read-through", library.do("GET user:3"), library.do("GET user:404"))
		return strings.Join(lines, "\n")
	}
}

func show[T any](reply T, err error) string {
	switch {
	case errors.Is(err, redis.Nil) || rueidis.IsRedisNil(err):
		return "nil"
	case err != nil:
		return err.Error()
	}
	return fmt.Sprint(reply)
}

func each[T, U any](all []T, convert func(T) U) (converted []U) {
	for _, one := range all {
		converted = append(converted, convert(one))
	}
	return converted
}

func goRedisClient(t *testing.T, options *redis.Options) *redis.Client {
	client := redis.NewClient(options)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func newGoRedis(t *testing.T, addr string) goLibrary {
	ctx, client := t.Context(), goRedisClient(t, &redis.Options{Addr: addr})
	words := func(command string) []any {
		return each(strings.Fields(command), func(word string) any { return word })
	}
	batch := func(pipe redis.Pipeliner) func(...string) []string {
		return func(commands ...string) []string {
			queued := each(commands, func(command string) *redis.Cmd { return pipe.Do(ctx, words(command)...) })
			must(pipe.Exec(ctx))(t)
			return each(queued, func(cmd *redis.Cmd) string { return show(cmd.Result()) })
		}
	}
	return goLibrary{
		do:          func(command string) string { return show(client.Do(ctx, words(command)...).Result()) },
		pipeline:    batch(client.Pipeline()),
		transaction: batch(client.TxPipeline()),
		script: func(key, n string) string {
			return show(redis.NewScript(addLua).Run(ctx, client, []string{key}, n).Result())
		},
		subscribe: func(channel string) func() string {
			subscription := client.Subscribe(ctx, channel)
			return func() string {
				defer subscription.Close()
				ctx, cancel := context.WithTimeout(ctx, patience)
				defer cancel()
				return must(subscription.ReceiveMessage(ctx))(t).Payload
			}
		},
	}
}

func rueidisClient(t *testing.T, addr string) rueidis.Client {
	client := must(rueidis.NewClient(rueidis.ClientOption{InitAddress: []string{addr}}))(t)
	t.Cleanup(client.Close)
	return client
}

func newRueidis(t *testing.T, addr string) goLibrary {
	ctx, client := t.Context(), rueidisClient(t, addr)
	build := func(command string) rueidis.Completed {
		return client.B().Arbitrary(strings.Fields(command)...).Build()
	}
	result := func(r rueidis.RedisResult) string { return show(r.ToAny()) }
	return goLibrary{
		do:       func(command string) string { return result(client.Do(ctx, build(command))) },
		pipeline: func(commands ...string) []string { return each(client.DoMulti(ctx, each(commands, build)...), result) },
		transaction: func(commands ...string) []string {
			replies := client.DoMulti(ctx, each(append(append([]string{"MULTI"}, commands...), "EXEC"), build)...)
			return each(must(replies[len(replies)-1].ToArray())(t), func(m rueidis.RedisMessage) string { return show(m.ToAny()) })
		},
		script: func(key, n string) string {
			return result(rueidis.NewLuaScript(addLua).Exec(ctx, client, []string{key}, []string{n}))
		},
		subscribe: func(channel string) func() string {
			heard := make(chan string, 2)
			go func() {
				ctx, cancel := context.WithTimeout(ctx, patience)
				defer cancel()
				err := client.Receive(ctx, client.B().Subscribe().Channel(channel).Build(), func(m rueidis.PubSubMessage) { heard <- m.Message })
				heard <- fmt.Sprint(err)
			}()
			return func() string { return <-heard }
		},
	}
}

func TestRueidisCachesInTheClientUntilAWrite(t *testing.T) {
	t.Parallel()
	p, db := startShop(t)
	client, writer := rueidisClient(t, p.Addr), p.Dial()
	read := func(key string) (value string, fromClient bool) {
		reply := client.DoCache(t.Context(), client.B().Get().Key(key).Cache(), time.Hour)
		return show(reply.ToString()), reply.IsCacheHit()
	}
	// Filling a read-through key may itself bring a notice, so the copy need not stay at the first read.
	settlesOn := func(key, want string) {
		t.Helper()
		testenv.Eventually(t, "the client to keep "+want, func() bool {
			value, fromClient := read(key)
			return value == want && fromClient
		})
	}

	writer.Must("SET plain one", "OK")
	settlesOn("plain", "one")
	writer.Must("SET plain two", "OK")
	settlesOn("plain", "two")

	first, _ := read("user:1")
	equal(t, "the first read of a read-through key", first, "Ada")
	settlesOn("user:1", "Ada")
	db.Exec(t, "UPDATE users SET name = 'Barbara' WHERE id = 1")
	writer.Must("DEL user:1", "1")
	settlesOn("user:1", "Barbara")
	writer.Must("SET user:1 Niklaus", "OK")
	settlesOn("user:1", "Niklaus")
	equal(t, "loads", p.Metric("cacheproxy_loads_total"), 2)
}
