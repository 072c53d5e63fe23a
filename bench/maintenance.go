package main

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

// maintenance runs each command to its end, on a tenth of the keys and then on all.
func maintenance(l *lab) error {
	items := sized(l, 1_000_000, 10_000)
	db, err := l.startPostgres(1, itemsTable(items))
	if err != nil {
		return err
	}
	redis, err := l.startRedis()
	if err != nil {
		return err
	}
	config, err := l.writeFile(".yaml", inFrontOf(redis.Addr)+db.source()+itemRule("item:", "1h")+batchSetting)
	if err != nil {
		return err
	}
	const rate = "--rate=1000000"
	var rows [][]string
	peaks := map[string][]float64{}
	for _, keys := range []int{items / 10, items} {
		var names strings.Builder
		for id := range keys {
			fmt.Fprintf(&names, "item:%d\n", id+1)
		}
		for _, c := range []struct{ command, arg, outcome string }{{"warm", rate, "loaded"}, {"audit", rate, "same"}, {"purge", "item:*", "values"}} {
			began := time.Now()
			said, peak, err := l.runCommand(strings.NewReader(names.String()), c.command, "--config", config, c.arg)
			if err != nil {
				return err
			}
			if want := fmt.Sprint(" ", keys, " ", c.outcome); !strings.Contains(strings.ReplaceAll(said, ",", ""), want) {
				return fmt.Errorf("%s does not report%s: %s", c.command, want, lastLines(said))
			}
			rows = append(rows, []string{c.command, count(float64(keys)), seconds(time.Since(began).Seconds()), megabytes(peak)})
			peaks[c.command] = append(peaks[c.command], peak)
		}
		if left, err := redis.Client().Keys(l.ctx, "item:*").Result(); err != nil || len(left) > 0 {
			return errors.Join(err, fmt.Errorf("purge has left %d keys", len(left)))
		}
	}
	l.table([]string{"Command", "Keys", "Time", "Peak memory"}, rows...)
	for _, name := range []string{"warm", "audit", "purge"} {
		l.atMost(name+": peak memory against a tenth of the keys", peaks[name][1]/peaks[name][0], 2, ratio)
	}
	return nil
}

// runCommand samples the peak while cacheproxy runs. The figure that Linux gives at its exit would include this process's memory.
func (l *lab) runCommand(input io.Reader, args ...string) (said string, peak float64, _ error) {
	var text strings.Builder
	cmd := command(l.ctx, l.Binary, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = input, &text, &text
	if err := cmd.Start(); err != nil {
		return "", 0, err
	}
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	for {
		select {
		case err := <-exited:
			if err != nil {
				return "", 0, fmt.Errorf("%s: %w\n%s", args[0], err, lastLines(text.String()))
			}
			return text.String(), peak, nil
		case <-time.After(5 * time.Millisecond):
			_, now, _ := memory(cmd.Process.Pid) // fails once it has exited
			peak = max(peak, now)
		}
	}
}
