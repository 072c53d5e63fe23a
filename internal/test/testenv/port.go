package testenv

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"testing"
)

// Ports come from below the range that the kernel hands out by itself, so that no outgoing
// connection takes the port of a server that is down for a moment. Redis Cluster's bus port,
// 10000 higher, is outside both ranges.
const firstPort, portCount = 10000, 10000

// Port is a loopback TCP port that no other user of this package, in any process, is given.
type Port struct {
	Number int
	Addr   string

	// claim holds the UDP port of the same number: a lock that leaves the TCP port free, and that
	// the kernel releases when the process dies.
	claim net.PacketConn
}

// ReservePort finds a port on which nothing listens, and keeps it until Close.
func ReservePort() (*Port, error) {
	var failure error
	for range 100 {
		number := firstPort + rand.IntN(portCount)
		addr := net.JoinHostPort("127.0.0.1", strconv.Itoa(number))
		claim, err := net.ListenPacket("udp", addr)
		if err != nil {
			failure = err
			continue
		}
		if failure = checkUnused(addr); failure == nil {
			return &Port{Number: number, Addr: addr, claim: claim}, nil
		}
		failure = errors.Join(failure, claim.Close())
	}
	return nil, fmt.Errorf("no free port: %w", failure)
}

// NewPort reserves a port until the test ends. It refuses connections until the test listens on it.
func NewPort(t testing.TB) *Port {
	t.Helper()
	port, err := ReservePort()
	must(t, err)
	cleanUp(t, port.Close)
	return port
}

// Close gives up the reservation.
func (p *Port) Close() error { return p.claim.Close() }

func checkUnused(addr string) error {
	return withoutForks(func() error {
		listener, err := net.Listen("tcp", addr)
		if err != nil {
			return err
		}
		return listener.Close()
	})
}
