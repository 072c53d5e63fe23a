package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func tagsFile(t *testing.T, server *testenv.Redis) (string, *testenv.Database) {
	db := testenv.NewSQLite(t)
	db.Exec(t, "CREATE TABLE tags (name text, note text); INSERT INTO tags VALUES ('a', 'first'), (char(27) || '[2J', char(27) || ']0;x')")
	return configFile(t, proxytest.On(server)+fmt.Sprintf(`sources: {shop: {url: %q}}
rules:
  - {prefix: "tag:", db: 2, params: "<name:text>", ttl: 1h, load: {source: shop, as: raw, query: "SELECT note FROM tags WHERE name = :name"}}
  - {prefix: "dice", db: 2, params: "", ttl: 1h, load: {source: shop, query: "SELECT random()"}}
  - {prefix: "report:", db: 2}
`, db.URL)), db
}

func TestAnIncidentFromTheCommandLine(t *testing.T) {
	t.Parallel()
	file, db := tagsFile(t, testenv.NewRedis(t, "--requirepass", password))
	run := func(input string, status int, command string, phrases ...string) {
		t.Helper()
		p := startWith(t, strings.NewReader(input), append(strings.Fields(command), "--config", file, "--db", "2")...).exits(status, phrases...)
		if strings.Contains(p.output(), "\x1b") {
			t.Errorf("%s prints a control character: %q", command, p.output())
		}
	}
	run("tag:a\r\n\ntag:b\n\"tag:\\x1b[2J\"\ndice\nother\n", 1, "warm", "3 loaded, 0 already cached, 1 with no row, 1 failed", "failed    other: *no read-through rule")
	run("", 0, "inspect tag:a", "tag:<name:text>, read-through", "cached *string first", "expires *in ", "compared *the same")
	run("", 0, "audit tag:*", "3 same, 0 stale")

	db.Exec(t, "UPDATE tags SET note = 'second'; INSERT INTO tags VALUES ('b', 'new')")
	run("", 0, "inspect tag:b", "a negative entry", "source *string new", "DIFFERENT")
	run("", 0, "purge --dry-run tag:*", `"tag:\x1b[2J"`, "would purge: 2 values, 1 negative")
	run("", 0, "purge tag:a", "purged: 1 values")
	run("", 1, "audit --repair --settle 1ms", "repaired  tag:b", `cached  string "\x1b]0;x"`, "unstable  dice: *a different answer each time", "0 same, 2 stale")
	run("", 1, "purge tags:*", "no key of a cache rule")
	run("", 1, "audit report:*", "no key of a read-through rule")
	run("", 80, "warm --rate 0", "is not a rate")
	run(strings.Repeat("x", 70000), 1, "warm", "longer than 64 KB")
}

func TestWarmStopsCleanlyOnAnInterrupt(t *testing.T) {
	t.Parallel()
	file, _ := tagsFile(t, testenv.NewRedis(t))
	input, feed, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer input.Close()
	defer feed.Close()
	p := startWith(t, input, "warm", "--config", file, "--db", "2", "--rate", "1")
	_, _ = io.WriteString(feed, "tag:a\nother\n")
	p.awaits("failed    other")
	p.signal(syscall.SIGINT).exits(1, "warmed: 1 loaded", "interrupted")
}

func TestProgressShowsOnATerminal(t *testing.T) {
	t.Parallel()
	file, _ := tagsFile(t, testenv.NewRedis(t))
	binary, _ := os.Executable()
	// The input stays open, and so warm goes on running, until the file $END exists.
	end := filepath.Join(t.TempDir(), "end")
	const line = `(echo tag:a; until [ -e "$END" ]; do sleep 0.05; done) | "$BINARY" warm --config "$FILE" --db 2`
	p := &program{t: t, cmd: exec.CommandContext(t.Context(), testenv.Need(t, "script"), "-qec", line, os.DevNull)}
	p.cmd.Env = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0", "BINARY="+binary, "FILE="+file, "END="+end)
	p.run()
	p.awaits("s: 1 loaded, 0 already cached, 0 with no row")
	write(t, end, "")
	p.exits(0, eraseLine+"warmed: ")
}
