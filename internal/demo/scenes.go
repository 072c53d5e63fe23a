package demo

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	crowd       = 100 // readers in the stampede
	repeats     = 20  // reads of the missing row
	missingUser = 99999
	newName     = "new name"
	// slowMachine is how long any step may take.
	slowMachine = 30 * time.Second
)

var sides = [...]string{"without the proxy", "with the proxy"}

// application reads users.
type application struct {
	redis  redis.Cmdable
	prefix string
	db     *sql.DB // nil under a read-through rule, where the proxy does the loading
}

func (a application) key(id int) string { return a.prefix + strconv.Itoa(id) }

// read returns a user as JSON, or "" if there is none. With a database it is the usual cache-aside.
func (a application) read(ctx context.Context, id int) (string, error) {
	value, err := a.redis.Get(ctx, a.key(id)).Result()
	if !errors.Is(err, redis.Nil) {
		return value, err
	}
	if a.db == nil {
		return "", nil
	}
	var user struct {
		ID    int    `json:"id"`
		Name  string `json:"name"`
		Email string `json:"email"`
	}
	err = a.db.QueryRowContext(ctx, userQuery, sql.Named("id", id)).Scan(&user.ID, &user.Name, &user.Email)
	if errors.Is(err, sql.ErrNoRows) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	encoded, _ := json.Marshal(user)
	return string(encoded), a.redis.Set(ctx, a.key(id), encoded, 5*time.Minute).Err()
}

// scene is one comparison of the demo. play returns the value that its last read gave.
type scene struct {
	title string
	play  func(context.Context, application) (string, error)
}

func (s *Stage) scenes() []scene {
	return []scene{
		{fmt.Sprintf("Stampede: %d readers miss one key at once", crowd), stampede},
		{fmt.Sprintf("Missing row: %d reads of a user who does not exist", repeats), missingRow},
		{"Update: UPDATE and DEL while a load of the old row is running, then a read", s.racingUpdate},
	}
}

// await returns once done reports true. It gives up in the end, so that a scene which has gone wrong still prints its figures.
func await(ctx context.Context, done func() bool) {
	ctx, cancel := context.WithTimeout(ctx, slowMachine)
	defer cancel()
	for range wake.Every(ctx, time.Millisecond) {
		if done() {
			return
		}
	}
}

// duringQueries starts the readers, waits until begun queries have started, and calls meanwhile before any query can end.
func duringQueries(ctx context.Context, readers int, read func(i int) error, begun int64, meanwhile func() error) error {
	gate.Lock()
	begun += queries.Load()
	group, reading := errgroup.WithContext(ctx)
	for i := range readers {
		group.Go(func() error { return read(i) })
	}
	await(reading, func() bool { return queries.Load() >= begun })
	err := meanwhile()
	gate.Unlock()
	return errors.Join(err, group.Wait())
}

func stampede(ctx context.Context, app application) (string, error) {
	values, loaders := make([]string, crowd), int64(1)
	if app.db != nil {
		loaders = crowd
	}
	err := duringQueries(ctx, crowd, func(i int) (err error) {
		values[i], err = app.read(ctx, 1)
		return err
	}, loaders, func() error { return nil })
	return values[crowd-1], err
}

func missingRow(ctx context.Context, app application) (value string, err error) {
	for i := 0; i < repeats && err == nil; i++ {
		value, err = app.read(ctx, missingUser)
	}
	return value, err
}

// updateDuringLoad renames a user, and deletes the key, while a reader loads the old row.
func (s *Stage) updateDuringLoad(ctx context.Context, app application, id int) error {
	rename := func(name string) error {
		_, err := s.db.ExecContext(ctx, "UPDATE users SET name = ? WHERE id = ?", name, id)
		return err
	}
	if err := rename("old name"); err != nil {
		return err
	}
	return duringQueries(ctx, 1, func(int) error {
		_, err := app.read(ctx, id)
		return err
	}, 1, func() error { return errors.Join(rename(newName), app.redis.Del(ctx, app.key(id)).Err()) })
}

func (s *Stage) racingUpdate(ctx context.Context, app application) (string, error) {
	const id = 2
	if err := s.updateDuringLoad(ctx, app, id); err != nil {
		return "", err
	}
	return app.read(ctx, id)
}

// Perform plays each scene on Redis alone and through the proxy, and prints the queries that SQLite counted.
func (s *Stage) Perform(ctx context.Context, out io.Writer, proxy net.Addr) error {
	direct, proxied := s.client(nil), s.client(proxy)
	defer direct.Close()
	defer proxied.Close()
	fmt.Fprintf(out, "A table of %d users in SQLite, where each query takes %v.\n", users, queryTime)
	if err := s.performAside(ctx, out, direct, proxied); err != nil {
		return err
	}

	plain, protected := application{direct, "demo:plain:", s.db}, application{proxied, "demo:user:", nil}
	for _, app := range []application{plain, protected} {
		// An earlier run may have used the same Redis.
		for _, id := range []int{1, 2, missingUser} {
			if err := app.redis.Del(ctx, app.key(id)).Err(); err != nil {
				return err
			}
		}
	}

	fmt.Fprint(out, "\n2. Read-through. The rule for demo:user:<id> has the SQL, and the application only sends GET.\n")
	for _, scene := range s.scenes() {
		fmt.Fprintf(out, "\n%s\n", scene.title)
		for i, app := range []application{plain, protected} {
			before := queries.Load()
			value, err := scene.play(ctx, app)
			if err != nil {
				return err
			}
			if value == "" {
				value = "(nil)"
			}
			fmt.Fprintf(out, "  %-18s queries: %3d   answer: %s\n", sides[i], queries.Load()-before, value)
		}
	}
	return nil
}

// client connects to the proxy or, given nil, straight to Redis.
func (s *Stage) client(proxy net.Addr) *redis.Client {
	options, _ := redis.ParseURL(s.Config.Redis.URL) // The configuration has been checked.
	options.PoolSize = 2 * crowd                     // The stampede keeps a connection for each reader.
	options.ReadTimeout = slowMachine
	if proxy != nil {
		options.Network, options.Addr, options.TLSConfig = proxy.Network(), proxy.String(), nil
	}
	return redis.NewClient(options)
}

// Linger prints what to try, and keeps some traffic running until ctx ends.
func (s *Stage) Linger(ctx context.Context, out io.Writer, proxy, admin net.Addr) {
	cli := "redis-cli -s " + proxy.String()
	if tcp, ok := proxy.(*net.TCPAddr); ok {
		cli = fmt.Sprintf("redis-cli -p %d", tcp.Port)
		if !tcp.IP.IsUnspecified() && !tcp.IP.Equal(net.IPv4(127, 0, 0, 1)) {
			cli += " -h " + tcp.IP.String()
		}
	}
	if db := s.Config.Redis.DB; db != 0 {
		cli += fmt.Sprintf(" -n %d", db)
	}
	fmt.Fprintf(out, `
The proxy is still serving, with a little traffic on other keys. Its status page is at http://%[3]s/
Try these, or stop it with Ctrl-C:

  %[1]s GET demo:user:42      # loads the row, once
  %[1]s TTL demo:user:42      # between 240 and 360
  %[1]s GET demo:user:%[2]d   # no such row, and that is cached too
  %[1]s DEL demo:user:42      # the next read loads again
  curl -s http://%[3]s/metrics | grep '^cacheproxy_loads.*user'
  cacheproxy suggest --admin %[3]s
`, cli, missingUser, admin)
	s.keepBusy(ctx, proxy)
}
