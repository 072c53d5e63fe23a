package server

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

func TestWaitOnSeveralPrimariesAnswersTheSmallestOfEachCount(t *testing.T) {
	for replies, want := range map[string]string{
		":3\r\n":               ":3\r\n",
		":10\r\n:9\r\n:11\r\n": ":9\r\n",
		// One primary has not synced its own file, and the other has no replica that has.
		"*2\r\n:0\r\n:1\r\n*2\r\n:1\r\n:0\r\n": "*2\r\n:0\r\n:0\r\n",
	} {
		if got := smallestCounts(resp.Split([]byte(replies))); string(got) != want {
			t.Errorf("%q gives %q, want %q", replies, got, want)
		}
	}
}
