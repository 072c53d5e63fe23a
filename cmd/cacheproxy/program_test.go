package main

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// asProgram in the environment makes the test's binary be cacheproxy itself.
const asProgram = "CACHEPROXY_TEST_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	os.Exit(testenv.Main(m))
}

// program is a run of cacheproxy.
type program struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr proxytest.Log
}

func start(t *testing.T, args ...string) *program {
	t.Helper()
	return startWith(t, nil, args...)
}

func startWith(t *testing.T, stdin io.Reader, args ...string) *program {
	t.Helper()
	binary, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	p := &program{t: t, cmd: exec.CommandContext(t.Context(), binary, args...)}
	p.cmd.Dir = t.TempDir()
	p.cmd.Env = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0", "TMPDIR="+p.cmd.Dir)
	p.cmd.Stdin = stdin
	p.run()
	return p
}

// run starts the command, and shows its output if the test fails.
func (p *program) run() {
	p.t.Helper()
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	if err := testenv.Spawn(p.cmd); err != nil {
		p.t.Fatal(err)
	}
	p.t.Cleanup(func() {
		if _ = p.cmd.Wait(); p.t.Failed() {
			p.t.Logf("%v printed:\n%s", p.cmd.Args, p.output())
		}
	})
}

func (p *program) output() string { return p.stdout.String() + p.stderr.String() }

// exits waits for the end, and checks the status and that the output has each phrase. A * stands for any text.
func (p *program) exits(status int, phrases ...string) *program {
	p.t.Helper()
	if err := p.cmd.Wait(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		p.t.Fatal(err)
	}
	if got := p.cmd.ProcessState.ExitCode(); got != status {
		p.t.Errorf("the exit status is %d, want %d", got, status)
	}
	for _, phrase := range phrases {
		if !regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(phrase), `\*`, ".*")).MatchString(p.output()) {
			p.t.Errorf("the output lacks %q", phrase)
		}
	}
	if strings.Contains(p.output(), password) {
		p.t.Error("the output has the password")
	}
	return p
}

// awaits returns the groups of pattern once the output has it.
func (p *program) awaits(pattern string) (groups []string) {
	p.t.Helper()
	testenv.Eventually(p.t, "the output to have "+pattern, func() bool {
		groups = regexp.MustCompile(pattern).FindStringSubmatch(p.output())
		return groups != nil
	})
	return groups[1:]
}

func (p *program) signal(signal syscall.Signal) *program {
	p.t.Helper()
	if err := p.cmd.Process.Signal(signal); err != nil {
		p.t.Fatal(err)
	}
	return p
}

const password = "hunter2-swordfish"

func write(t *testing.T, path, yaml string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(yaml), 0o600); err != nil {
		t.Fatal(err)
	}
}

func configFile(t *testing.T, yaml string) string {
	path := filepath.Join(t.TempDir(), "cacheproxy.yaml")
	write(t, path, yaml)
	return path
}

func redisCLI(t *testing.T, args ...string) string {
	t.Helper()
	p := &program{t: t, cmd: exec.CommandContext(t.Context(), testenv.Need(t, "redis-cli"), args...)}
	p.run()
	return strings.TrimSpace(p.exits(0).output())
}
