// Package testenv runs real servers for tests and benchmarks, and injects faults between them.
//
// Every server listens on loopback, keeps its files in a temporary folder, and dies with the
// process that started it. StartX returns a server for the caller to close. NewX is the same for
// a test: it closes the server when the test ends, and skips the test if the program is missing.
package testenv

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

// patience bounds every wait. Only a failing test waits that long, so it is generous enough for a busy machine.
const patience = 30 * time.Second

var errNotInstalled = errors.New("is not installed")

// Find returns the path of a program. Beyond PATH, it looks where Debian puts database servers.
func Find(binary string) (string, error) {
	postgresDirs, _ := filepath.Glob("/usr/lib/postgresql/*/bin") // fails only on a bad pattern
	slices.Reverse(postgresDirs)                                  // newest first
	for _, dir := range append([]string{"", "/usr/sbin"}, postgresDirs...) {
		if path, err := exec.LookPath(filepath.Join(dir, binary)); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s %w; `make servers` or `make apps` installs it", binary, errNotInstalled)
}

// Need returns the path of a program. Without the program the test is skipped or, when
// CACHEPROXY_REQUIRE_SERVERS is 1, fails.
func Need(t testing.TB, binary string) string {
	t.Helper()
	path, err := Find(binary)
	must(t, err)
	return path
}

// Eventually waits until done reports true, and fails the test if it never does.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	if !poll(done) {
		t.Fatalf("waited %v for: %s", patience, what)
	}
}

// WithEnoughTime is for a scenario that must act before a real TTL or timer ends, which no gate can hold back.
// The scenario gets that time, and reports whether it was enough. If not, it runs again with twice as much,
// and the test fails once eight seconds were not enough.
func WithEnoughTime(t testing.TB, what string, first time.Duration, scenario func(time.Duration) (enough bool)) {
	t.Helper()
	for d := first; !scenario(d); d *= 2 {
		if d >= 8*time.Second {
			t.Fatalf("even %v were not enough for: %s", d, what)
		}
	}
}

// Main runs the tests, stops the database servers that they shared, and returns the exit code:
//
//	func TestMain(m *testing.M) { os.Exit(testenv.Main(m)) }
func Main(m *testing.M) int {
	// Tests mostly wait for servers, so at least four run at once, unless -parallel says otherwise.
	if parallel := flag.Lookup("test.parallel").Value.(flag.Getter); parallel.Get().(int) < 4 {
		_ = parallel.Set("4") // fails only on a bad number
	}
	code := m.Run()
	if err := errors.Join(sharedPostgres.close(), sharedMariaDB.close()); err != nil {
		fmt.Fprintln(os.Stderr, "testenv:", err)
		return 1
	}
	return code
}

func poll(done func() bool) bool {
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; !done(); pause = min(pause+time.Millisecond, 20*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

func must(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, errNotInstalled) && os.Getenv("CACHEPROXY_REQUIRE_SERVERS") != "1" {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func cleanUp(t testing.TB, undo func() error) {
	t.Cleanup(func() {
		if err := undo(); err != nil {
			t.Errorf("cleaning up: %v", err)
		}
	})
}
