package main

import (
	"fmt"
	"strconv"
)

const twemproxy, haproxy = "twemproxy", "haproxy"

func findTwemproxy() (string, error) { return find("nutcracker", "nutcracker") }
func findHAProxy() (string, error)   { return find("haproxy", "haproxy") }

// Both keep their defaults, but for room to take 1,000 clients at once.
const (
	twemproxyConfig = "bench:\n  listen: %s\n  redis: true\n  backlog: 4096\n  servers:\n    - %s:1\n"
	haproxyConfig   = `global
  maxconn 4096
listen bench
  mode tcp
  timeout connect 1m
  timeout client 1m
  timeout server 1m
  bind %s
  server redis %s
`
)

func startTwemproxy(l *lab, redisAddr string) (target, error) {
	stats, err := l.reservePort()
	if err != nil {
		return target{}, err
	}
	return startRival(l, twemproxy, findTwemproxy,
		func(addr string) string { return fmt.Sprintf(twemproxyConfig, addr, redisAddr) },
		"--stats-addr", "127.0.0.1", "--stats-port", strconv.Itoa(stats.Number), "--conf-file")
}

// startHAProxy terminates TLS if certificate is not empty.
func startHAProxy(l *lab, redisAddr, certificate string) (target, error) {
	return startRival(l, haproxy, findHAProxy, func(addr string) string {
		if certificate != "" {
			addr += " ssl crt " + strconv.Quote(certificate)
		}
		return fmt.Sprintf(haproxyConfig, addr, redisAddr)
	}, "-db", "-f")
}

// startRival puts the path of the configuration after args.
func startRival(l *lab, name string, find func() (string, error), config func(addr string) string, args ...string) (target, error) {
	program, err := find()
	if err != nil {
		return target{}, err
	}
	port, err := l.reservePort()
	if err != nil {
		return target{}, err
	}
	file, err := l.writeFile(".conf", config(port.Addr))
	if err != nil {
		return target{}, err
	}
	p, err := l.startServer(port.Addr, program, append(args, file)...)
	if err != nil {
		return target{}, err
	}
	return target{name: name, addr: port.Addr, pid: p.pid()}, nil
}
