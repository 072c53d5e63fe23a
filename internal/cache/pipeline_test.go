package cache_test

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// Hits, misses, local copies and plain commands take different ways, and on a Cluster different nodes.
func TestAMixedPipelineIsAnsweredInOrder(t *testing.T) {
	t.Parallel()
	row := func(id int64) (string, error) {
		return fmt.Sprint("row", id, strings.Repeat(".", int(id%7/6*3000))), nil
	}
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		for seed, settings := range []string{"ttl: 1h", "ttl: 1h, local: 1h"} {
			yaml, loaders := custom(store, settings, row)
			p := proxytest.Start(t, yaml, loaders)
			c, random := p.Dial(), rand.New(rand.NewPCG(uint64(seed), 0))
			counts := map[string]int{}
			for _, length := range []int{1, 2, 16, 65, 200, 3000} {
				var commands, replies []string
				for range length {
					id := int64(1000*seed + random.IntN(150))
					key, counter := fmt.Sprint("row:", id), fmt.Sprint("count:", seed, ":", id%10)
					value, _ := row(id)
					command, reply := "GET "+key, value
					switch random.IntN(40) {
					case 0:
						command, reply = "DEL "+key, "*"
					case 1:
						command, reply = "ECHO "+key, key
					case 2, 3, 4:
						command, reply = "STRLEN "+key, strconv.Itoa(len(value))
					case 5, 6, 7, 8, 9, 10, 11, 12:
						counts[counter]++
						command, reply = "INCR "+counter, strconv.Itoa(counts[counter])
					}
					commands, replies = append(commands, command), append(replies, reply)
				}
				c.Pipeline(commands...)
				c.Expect(replies...)
			}
			testenv.Eventually(t, "nothing is buffered", func() bool { return p.Metric("cacheproxy_buffered_bytes") == 0 })
		}
	})
}
