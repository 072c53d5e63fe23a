package admin_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// browser is a headless Chromium, driven over the DevTools protocol on a pair of pipes.
type browser struct {
	cmd     *exec.Cmd
	profile string

	mu         sync.Mutex
	requests   *os.File
	replies    *os.File
	reader     *bufio.Reader
	lastID     int
	complaints map[string][]string // exceptions and breaches of the content policy, by session
}

// chromium serves all the tests, since it is slow to start.
var (
	chromium      browser
	startChromium sync.Once
)

type object = map[string]any

func (b *browser) start(t *testing.T, binary string) {
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	var theirRequests, theirReplies *os.File
	var err error
	theirRequests, b.requests, err = os.Pipe()
	must(err)
	defer theirRequests.Close()
	b.replies, theirReplies, err = os.Pipe()
	must(err)
	defer theirReplies.Close()
	b.profile, err = os.MkdirTemp("", "cacheproxy-chromium-")
	must(err)
	b.reader, b.complaints = bufio.NewReader(b.replies), map[string][]string{}
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
		"--disable-sync", "--disable-background-timer-throttling", "--user-data-dir=" + b.profile, "--remote-debugging-pipe",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	cmd := exec.Command(binary, args...)
	cmd.ExtraFiles = []*os.File{theirRequests, theirReplies}
	must(testenv.Spawn(cmd))
	b.cmd = cmd
}

// close relies on Chromium to exit when its pipe closes, as it also does if the tests crash.
func (b *browser) close() {
	if b.cmd != nil {
		_ = b.requests.Close()
		defer time.AfterFunc(10*time.Second, func() { _ = b.cmd.Process.Kill() }).Stop()
		_ = b.cmd.Wait()
		_ = os.RemoveAll(b.profile)
	}
}

func (b *browser) call(t *testing.T, session, method string, params object, result any) {
	t.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lastID++
	request := object{"id": b.lastID, "method": method, "params": params}
	if session != "" {
		request["sessionId"] = session
	}
	text, _ := json.Marshal(request)
	_, _ = b.requests.Write(append(text, 0))
	_ = b.replies.SetReadDeadline(time.Now().Add(2 * time.Minute))
	for {
		text, err := b.reader.ReadBytes(0)
		if err != nil {
			t.Fatalf("%s: %v", method, err)
		}
		var message struct {
			ID                    int
			Method, SessionID     string
			Result, Error, Params json.RawMessage
		}
		_ = json.Unmarshal(text[:len(text)-1], &message)
		switch params := string(message.Params); {
		case message.Method == "Runtime.exceptionThrown", message.Method == "Log.entryAdded" && !strings.Contains(params, `"source":"network"`):
			b.complaints[message.SessionID] = append(b.complaints[message.SessionID], params)
		case message.ID != b.lastID:
		case message.Error != nil:
			t.Fatalf("%s: %s", method, message.Error)
		default:
			_ = json.Unmarshal(message.Result, result)
			return
		}
	}
}

// tab shows a status page.
type tab struct {
	t       *testing.T
	session string
}

const desktop, phone = 1200, 390

// open shows the page that handler serves, in a window of that width, and waits for its first figures.
func open(t *testing.T, handler http.Handler, width int) *tab {
	t.Helper()
	binary := testenv.Need(t, "chromium")
	startChromium.Do(func() { chromium.start(t, binary) })
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	var ids struct{ TargetID, SessionID string }
	chromium.call(t, "", "Target.createTarget", object{"url": "about:blank", "newWindow": true}, &ids)
	chromium.call(t, "", "Target.attachToTarget", object{"targetId": ids.TargetID, "flatten": true}, &ids)
	page := &tab{t, ids.SessionID}
	t.Cleanup(func() {
		text := page.text("body")
		if t.Failed() || strings.Contains(text, "NaN") || strings.Contains(text, "undefined") || strings.Contains(text, "hunter2") {
			t.Errorf("the page reads:\n%.3000s", text)
		}
		chromium.call(t, "", "Target.closeTarget", object{"targetId": ids.TargetID}, nil)
		chromium.mu.Lock()
		defer chromium.mu.Unlock()
		for _, complaint := range chromium.complaints[page.session] {
			t.Errorf("the page complains: %s", complaint)
		}
	})
	page.do("Runtime.enable", object{})
	page.do("Log.enable", object{})
	page.do("Emulation.setDeviceMetricsOverride", object{"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": width == phone})
	page.do("Page.navigate", object{"url": server.URL})
	page.awaits(`document.querySelector('main')?.hidden === false`)
	return page
}

func (p *tab) do(method string, params object) { chromium.call(p.t, p.session, method, params, nil) }

// eval returns the value of some JavaScript, as text.
func (p *tab) eval(script string) string {
	p.t.Helper()
	var reply struct {
		Result           struct{ Value any }
		ExceptionDetails json.RawMessage
	}
	chromium.call(p.t, p.session, "Runtime.evaluate", object{"expression": script, "returnByValue": true, "awaitPromise": true}, &reply)
	if reply.ExceptionDetails != nil {
		p.t.Fatalf("%s: %s", script, reply.ExceptionDetails)
	}
	return fmt.Sprint(reply.Result.Value)
}

func (p *tab) awaits(condition string) {
	p.t.Helper()
	testenv.Eventually(p.t, condition, func() bool {
		time.Sleep(100 * time.Millisecond)
		return p.eval(condition) == "true"
	})
}

// text is what the reader sees of the first element that a selector finds, on one line.
func (p *tab) text(selector string) string {
	p.t.Helper()
	return strings.Join(strings.Fields(p.eval(fmt.Sprintf(`document.querySelector(%q)?.innerText ?? ''`, selector))), " ")
}

// shows waits until an element has each of the phrases.
func (p *tab) shows(selector string, phrases ...string) {
	p.t.Helper()
	for _, phrase := range phrases {
		p.awaits(fmt.Sprintf(`document.querySelector(%q)?.innerText.replace(/\s+/g, ' ').includes(%q)`, selector, phrase))
	}
}
