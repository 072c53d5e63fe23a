package clients

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

// These imitate MediaWiki's commands. Each request has a connection of its own.

const wikiRule = `rules: [{prefix: "wiki:"}]`

// viewPage reads a page from the parser cache, which has two keys for it, and reports whether it had to parse.
func viewPage(s site, id int) (parsed bool) {
	conn := proxytest.Dial(s.T, s.addr)
	defer conn.Close()
	options, html := fmt.Sprint("wiki:pcache:idoptions:", id), fmt.Sprintf("wiki:pcache:idhash:%d-0!canonical", id)
	if conn.Do("GET "+options) != "nil" && conn.Do("GET "+html) != "nil" {
		return false
	}
	time.Sleep(usualLoad)
	conn.Must("SETEX "+html+" 86400 "+page, "OK")
	conn.Must("SETEX "+options+" 86400 options", "OK")
	return true
}

func TestAColdBurstOnAWikiParsesOnce(t *testing.T) {
	onBoth(t, wikiRule, func(s site) {
		const requests = 8
		s.checkLoads(s.afterLearning(func(id int) int {
			var parses atomic.Int32
			var all sync.WaitGroup
			for range requests {
				all.Go(func() {
					if viewPage(s, id) {
						parses.Add(1)
					}
				})
			}
			all.Wait()
			return int(parses.Load())
		}), requests, 1)
	})
}

func TestALoneEditorOfAWikiIsNotHeld(t *testing.T) {
	onBoth(t, wikiRule, func(s site) {
		held := s.afterLearning(func(id int) int {
			return s.held(func() {
				viewPage(s, id)
				// The form's request and the one that saves both look for a stashed edit, which nothing stores.
				for _, reads := range []int{1, 3} {
					conn := proxytest.Dial(s.T, s.addr)
					for range reads {
						conn.Must(fmt.Sprintf("GET wiki:stashedit:%032x", id), "nil")
					}
					_ = conn.Close()
				}
			})
		})
		equal(s.T, "reads held in the worst edit", held[len(held)-1], 0)
	})
}
