package deploy_test

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// After an upgrade in place, systemd kills whatever is still there once ExecStop has returned.
func TestTheUnitsStopWaitsForTheDrain(t *testing.T) {
	unit, err := os.ReadFile("debian/cacheproxy.service")
	if err != nil {
		t.Fatal(err)
	}
	script := regexp.MustCompile(`(?m)^ExecStop=/bin/sh -c '(.*)'$`).FindSubmatch(unit)
	if script == nil {
		t.Fatal("the unit has no ExecStop")
	}
	// The stand-in takes a while after SIGTERM, and leaves a file as it exits.
	drained := t.TempDir() + "/drained"
	proxy := exec.CommandContext(t.Context(), "sh", "-c", `trap 'sleep 0.3; : >"$0"; exit' TERM; echo; while :; do sleep 0.01; done`, drained)
	ready, _ := proxy.StdoutPipe()
	if err := proxy.Start(); err != nil {
		t.Fatal(err)
	}
	bufio.NewScanner(ready).Scan()
	go func() { _ = proxy.Wait() }()

	// After a crash there is no main process.
	for _, pid := range []string{"", fmt.Sprint(proxy.Process.Pid)} {
		stop := exec.CommandContext(t.Context(), "sh", "-c", strings.ReplaceAll(string(script[1]), "$$", "$"))
		stop.Env = append(os.Environ(), "MAINPID="+pid)
		if output, err := stop.CombinedOutput(); err != nil {
			t.Fatalf("with MAINPID=%s: %v: %s", pid, err, output)
		}
	}
	if _, err := os.Stat(drained); err != nil {
		t.Errorf("ExecStop returned before the drain had ended: %v", err)
	}
}
