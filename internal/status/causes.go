package status

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"
)

// Causes remembers the latest error that was logged with each message, for each rule. The metrics show that something fails, and
// Causes supplies the reason. The log holds no passwords, so neither does Causes. The zero value is ready to use.
type Causes struct {
	mu      sync.Mutex
	byTopic map[topic]cause
}

// topic is a log message and the rule that it is about. rule is empty if the message concerns the whole proxy.
type topic struct{ rule, message string }

type cause struct {
	time time.Time
	text string
}

// Watch returns a logger that also tells c of its warnings and errors, whatever its level.
func (c *Causes) Watch(log *slog.Logger) *slog.Logger {
	return slog.New(slog.NewMultiHandler(watcher{c}, log.Handler()))
}

func (c *Causes) note(record slog.Record) {
	var rule, text string
	for attribute := range record.Attrs {
		switch attribute.Key {
		case "rule":
			rule = attribute.Value.String()
		case "error":
			text = fmt.Sprintf("%.500s", attribute.Value)
		}
	}
	if text == "" {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byTopic == nil {
		c.byTopic = map[topic]cause{}
	}
	c.byTopic[topic{rule, record.Message}] = cause{record.Time, text}
}

// latest returns the last error that was logged for a rule with a message that contains words, or "".
func (c *Causes) latest(rule, words string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var latest cause
	for about, logged := range c.byTopic {
		if about.rule == rule && words != "" && strings.Contains(about.message, words) && logged.time.After(latest.time) {
			latest = logged
		}
	}
	return latest.text
}

// watcher is the log handler that feeds Causes.
type watcher struct{ causes *Causes }

func (watcher) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelWarn }
func (w watcher) WithAttrs([]slog.Attr) slog.Handler             { return w }
func (w watcher) WithGroup(string) slog.Handler                  { return w }

func (w watcher) Handle(_ context.Context, record slog.Record) error {
	w.causes.note(record)
	return nil
}
