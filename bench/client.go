package main

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// client is one connection. It sends no handshake, which twemproxy would refuse, never retries,
// and costs little of the CPU that it shares with the servers.
type client struct {
	socket  net.Conn
	out, in []byte
	read    int // how much of in has been returned
	framer  resp.ReplyFramer
}

// errorReply is a server's error, after which the connection still works.
type errorReply string

func (e errorReply) Error() string { return string(e) }

// dial makes a connection that ends with the scope.
func (s *scope) dial(addr string) (*client, error) {
	socket, err := (&net.Dialer{Timeout: patience}).DialContext(s.ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(s.ctx, func() { _ = socket.Close() })
	return &client{socket: socket}, nil
}

// dialMany spreads count connections over addrs.
func (s *scope) dialMany(count int, addrs ...string) (clients []*client, err error) {
	for i := range count {
		c, err := s.dial(addrs[i%len(addrs)])
		if err != nil {
			return nil, err
		}
		clients = append(clients, c)
	}
	return clients, nil
}

func (c *client) queue(args ...string) { c.out = resp.AppendCommand(c.out, args...) }

// receive returns the next reply, which is valid until the next call.
func (c *client) receive() ([]byte, error) {
	for {
		n, _, err := c.framer.Next(c.in[c.read:])
		if err != nil {
			return nil, err
		}
		if n > 0 {
			reply := c.in[c.read : c.read+n]
			if c.read += n; resp.IsError(reply) {
				return nil, errorReply(resp.Text(reply))
			}
			return reply, nil
		}
		if c.read > 0 {
			c.in, c.read = append(c.in[:0], c.in[c.read:]...), 0
		}
		if len(c.in) == cap(c.in) {
			c.in = slices.Grow(c.in, max(len(c.in), 4096))
		}
		if n, err = c.socket.Read(c.in[len(c.in):cap(c.in)]); err != nil {
			return nil, err
		}
		c.in = c.in[:len(c.in)+n]
	}
}

// exchange sends the count commands that are queued, and returns the last reply.
func (c *client) exchange(count int) (reply []byte, err error) {
	if err := c.socket.SetDeadline(time.Now().Add(patience)); err != nil {
		return nil, err
	}
	_, err = c.socket.Write(c.out)
	for c.out = c.out[:0]; count > 0 && err == nil; count-- {
		reply, err = c.receive()
	}
	return reply, err
}

func (c *client) do(args ...string) ([]byte, error) {
	c.queue(args...)
	return c.exchange(1)
}

// number runs a command whose reply must be an integer, or a string that spells one.
func (c *client) number(args ...string) (int64, error) {
	reply, err := c.do(args...)
	if err != nil {
		return 0, err
	}
	n, ok := resp.Int(reply)
	if !ok {
		return 0, fmt.Errorf("%v got %.80q, not a number", args, reply)
	}
	return n, nil
}

// expect runs a command whose reply must be want.
func (c *client) expect(want int64, args ...string) error {
	got, err := c.number(args...)
	if err == nil && got != want {
		err = fmt.Errorf("%v got %d, not %d", args, got, want)
	}
	return err
}

// cached is an application's cache-aside code for a number. Under a read-through rule it never gets a nil, and so never loads.
func (c *client) cached(key string, load func() (int64, error)) (int64, error) {
	reply, err := c.do("GET", key)
	if err != nil {
		return 0, err
	}
	if !resp.IsNull(reply) {
		return strconv.ParseInt(string(resp.Text(reply)), 10, 64)
	}
	value, err := load()
	if err == nil {
		_, err = c.do("SET", key, strconv.FormatInt(value, 10), "EX", "3600")
	}
	return value, err
}

// untilSeen reads key every millisecond until it holds version, and returns how long that took.
func (c *client) untilSeen(key string, version int64) (time.Duration, error) {
	for began := time.Now(); ; time.Sleep(time.Millisecond) {
		got, err := c.number("GET", key)
		if err != nil || got == version {
			return time.Since(began), err
		}
		if time.Since(began) > patience {
			return 0, fmt.Errorf("%s is still %d, %v after it became %d", key, got, patience, version)
		}
	}
}
