package wire

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
)

func regionsInUse() int {
	regions.Lock()
	defer regions.Unlock()
	return len(regions.all)
}

// Two large messages and a small one are read before the peer takes any, so what is lent must outlast the reads behind it.
func TestALargeMessageIsSentFromWhereItWasReadAndThenFreed(t *testing.T) {
	sizes := []int{2*pooledBuffer + 1, pooledBuffer + 7, 5}
	want := make([]byte, sizes[0]+sizes[1]+sizes[2])
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)

	for _, ending := range []string{"read", "closed while writing", "closed before"} {
		near, peer := net.Pipe()
		var mu sync.Mutex
		var out Outbox
		wrote := sync.NewCond(&mu)
		out.Init(&mu, func(error) { wrote.Broadcast() })
		out.Attach(&Conn{Conn: near})

		mu.Lock()
		var in inbox
		for unread, left := want, sizes; len(unread) > 0; {
			n := copy(in.space(), unread[:min(len(unread), 300_000)])
			unread = unread[n:]
			_ = in.feed(n, func(buf []byte) (used int, _ error) {
				for ; len(left) > 0 && len(buf)-used >= left[0]; left = left[1:] {
					out.Append(buf[used : used+left[0]])
					used += left[0]
				}
				return used, nil
			})
		}
		in.release()
		if len(out.queued) != 3 || regionsInUse() != 2 {
			t.Fatalf("three messages take %d chunks and %d regions", len(out.queued), regionsInUse())
		}
		if ending != "closed before" {
			out.Flush()
			mu.Unlock()
			got := make([]byte, len(want))
			if ending != "read" {
				got = got[:1000]
			}
			if _, err := io.ReadFull(peer, got); err != nil || !bytes.Equal(got, want[:len(got)]) {
				t.Fatalf("the bytes came changed: %v", err)
			}
			mu.Lock()
		}
		if ending != "read" {
			out.Close()
		}
		if ending == "closed while writing" && regionsInUse() == 0 {
			t.Fatal("a region was freed while it was being written from")
		}
		_ = peer.Close()
		for out.writing {
			wrote.Wait()
		}
		mu.Unlock()
		if n := regionsInUse(); n != 0 {
			t.Fatalf("%s: %d regions are left", ending, n)
		}
	}
}
