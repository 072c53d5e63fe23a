package sample

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

var ttlWords = map[string]struct {
	unit     time.Duration
	absolute bool
}{
	"ex": {time.Second, false}, "setex": {time.Second, false}, "expire": {time.Second, false},
	"px": {time.Millisecond, false}, "psetex": {time.Millisecond, false}, "pexpire": {time.Millisecond, false},
	"exat": {time.Second, true}, "expireat": {time.Second, true},
	"pxat": {time.Millisecond, true}, "pexpireat": {time.Millisecond, true},
}

// ttlOf returns the life that a command gives its key, or 0.
func ttlOf(cmd *feature.Command, now time.Time) time.Duration {
	word, at := cmd.Spec.Name, 2
	for i := 3; word == "set" && i < len(cmd.Args); i++ {
		for option := range ttlWords {
			if resp.Is(cmd.Args[i], option) {
				word, at = option, i+1
			}
		}
	}
	form, timed := ttlWords[word]
	if !timed || at >= len(cmd.Args) {
		return 0
	}
	const century = 100 * 365 * 24 * time.Hour
	n, _ := resp.ParseInt(cmd.Args[at])
	ttl := time.Duration(min(max(n, 0), int64(century/form.unit))) * form.unit
	if form.absolute {
		ttl -= time.Duration(now.UnixNano())
	}
	return max(ttl, 0)
}
