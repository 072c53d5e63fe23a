package testenv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// watchdogScript waits for the end of its input, which comes when this process dies, however it
// dies. It then ends the server's process group, frozen or not, and removes the server's folder.
const watchdogScript = `read _; kill -$1 -$2; kill -CONT -$2; sleep 1; rm -rf "$3"`

// spawning is held while a child starts. Until it has become the new program, a child holds a
// copy of every socket of this process, so that a listener closed meanwhile would stay open.
var spawning sync.RWMutex

// Spawn is cmd.Start for a test that runs beside others, whose ports the child could otherwise keep open.
func Spawn(cmd *exec.Cmd) error {
	spawning.RLock()
	defer spawning.RUnlock()
	return cmd.Start()
}

func withoutForks(do func() error) error {
	spawning.Lock()
	defer spawning.Unlock()
	return do()
}

// server is a program with a folder and a port, both of which outlast its restarts.
type server struct {
	binary string
	dir    string
	owner  *syscall.Credential // nil: this process's user
	port   *Port

	killSignal syscall.Signal // ends the program and its children at once
	args       func() []string
	ping       func() error // must succeed only against this very server

	pid    int
	exited chan struct{} // closed once pid has been reaped; nil before the first start
}

func newServer(binary string) (*server, error) {
	path, err := Find(binary)
	if err != nil {
		return nil, err
	}
	// Not t.TempDir: its names are too long for a Unix socket.
	dir, err := os.MkdirTemp("", "cacheproxy-")
	if err != nil {
		return nil, err
	}
	return &server{binary: path, dir: dir, killSignal: syscall.SIGKILL}, nil
}

// dropRoot makes the server run as nobody if this process is root, which databases refuse to be.
func (s *server) dropRoot() error {
	if os.Geteuid() != 0 {
		return nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return err
	}
	uid, uidErr := strconv.Atoi(nobody.Uid)
	gid, gidErr := strconv.Atoi(nobody.Gid)
	if err := errors.Join(uidErr, gidErr); err != nil {
		return err
	}
	s.owner = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	return os.Chown(s.dir, uid, gid)
}

func (s *server) path(name string) string { return filepath.Join(s.dir, name) }

// writeFile writes a file that the server's user can read. The folder keeps other users out.
func (s *server) writeFile(name, content string) error {
	return errors.Join(os.WriteFile(s.path(name), []byte(content), 0o600), os.Chmod(s.path(name), 0o644))
}

func (s *server) command(binary string, args ...string) *exec.Cmd {
	cmd := exec.Command(binary, args...)
	cmd.Dir = s.dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Credential: s.owner}
	return cmd
}

// initialize runs the program that creates the server's data files.
func (s *server) initialize(binary string, args ...string) error {
	path, err := Find(binary)
	if err != nil {
		return err
	}
	var output strings.Builder
	cmd := s.command(path, args...)
	cmd.Stdout, cmd.Stderr = &output, &output
	if err = Spawn(cmd); err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		return fmt.Errorf("%s: %w\n%s", binary, err, &output)
	}
	return nil
}

// startOnFreePort tries another port if another program takes the first before the server binds it.
func (s *server) startOnFreePort() (err error) {
	for attempt := 1; ; attempt++ {
		if s.port, err = ReservePort(); err != nil {
			return err
		}
		err = s.start()
		if err == nil || attempt == 5 || !strings.Contains(err.Error(), "Address already in use") {
			return err
		}
		if err := s.port.Close(); err != nil {
			return err
		}
	}
}

// start runs the program and waits until it answers.
func (s *server) start() error {
	if s.running() {
		return fmt.Errorf("%s is already running", s.binary)
	}
	if err := s.launch(); err != nil {
		return err
	}
	var err error
	poll(func() bool {
		err = s.ping()
		return err == nil || !s.running()
	})
	if err != nil {
		s.stop(s.killSignal)
		log, _ := os.ReadFile(s.path("log")) // only adds detail to the failure
		return fmt.Errorf("%s did not start: %w\n%s", s.binary, err, log)
	}
	return nil
}

func (s *server) launch() error {
	log, err := os.Create(s.path("log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := s.command(s.binary, s.args()...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Env = append(os.Environ(), "LC_ALL=C") // startOnFreePort reads the log
	if err := Spawn(cmd); err != nil {
		return err
	}
	watchdog := exec.Command("sh", "-c", watchdogScript, "watchdog",
		strconv.Itoa(int(s.killSignal)), strconv.Itoa(cmd.Process.Pid), s.dir)
	watchdog.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // out of the reach of Ctrl-C
	if _, err = watchdog.StdinPipe(); err == nil {
		err = Spawn(watchdog)
	}
	if err != nil {
		return errors.Join(err, cmd.Process.Kill(), cmd.Wait())
	}
	exited := make(chan struct{})
	s.pid, s.exited = cmd.Process.Pid, exited
	go func() {
		defer close(exited)
		// Both end by a signal, which Wait reports as an error.
		_ = cmd.Wait()
		_ = watchdog.Process.Kill()
		_ = watchdog.Wait()
	}()
	return nil
}

func (s *server) running() bool {
	select {
	case <-s.exited:
		return false
	default:
		return s.exited != nil
	}
}

// signal reaches the program and the children in its process group.
func (s *server) signal(sig syscall.Signal) {
	if s.running() {
		_ = syscall.Kill(-s.pid, sig) // fails only if the program has just exited
	}
}

func (s *server) stop(sig syscall.Signal) {
	if s.running() {
		s.signal(sig)
		<-s.exited
	}
}

func (s *server) close() error {
	s.stop(s.killSignal)
	err := os.RemoveAll(s.dir)
	if s.port != nil {
		err = errors.Join(err, s.port.Close())
		s.port = nil
	}
	return err
}
