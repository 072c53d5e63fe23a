package main

import (
	"errors"
	"fmt"
	"strconv"
)

const twemproxy, haproxy = "twemproxy", "haproxy"

func findTwemproxy() (string, error) { return find("nutcracker", "nutcracker") }
func findHAProxy() (string, error)   { return find("haproxy", "haproxy") }

// Both keep their default settings.
const (
	twemproxyConfig = "bench:\n  listen: %s\n  redis: true\n  servers:\n    - %s:1\n"
	haproxyConfig   = `listen bench
  mode tcp
  timeout connect 1m
  timeout client 1m
  timeout server 1m
  bind %s
  server redis %s
`
)

// startPeers starts those of twemproxy and HAProxy that are installed.
func (l *lab) startPeers(redisAddr string) (peers []target, _ error) {
	for _, start := range []func(*lab, string) (target, error){startTwemproxy, startHAProxy} {
		peer, err := start(l, redisAddr)
		var missing missingProgram
		switch {
		case errors.As(err, &missing):
			l.skip("the comparison with "+missing.name, missing)
		case err != nil:
			return nil, err
		default:
			peers = append(peers, peer)
		}
	}
	return peers, nil
}

func startTwemproxy(l *lab, redisAddr string) (target, error) {
	stats, err := l.reservePort()
	if err != nil {
		return target{}, err
	}
	return startPeer(l, twemproxy, findTwemproxy,
		func(addr string) string { return fmt.Sprintf(twemproxyConfig, addr, redisAddr) },
		"--stats-addr", "127.0.0.1", "--stats-port", strconv.Itoa(stats.Number), "--conf-file")
}

func startHAProxy(l *lab, redisAddr string) (target, error) {
	return startPeer(l, haproxy, findHAProxy, func(addr string) string { return fmt.Sprintf(haproxyConfig, addr, redisAddr) }, "-db", "-f")
}

// startPeer puts the path of the configuration after args.
func startPeer(l *lab, name string, find func() (string, error), config func(addr string) string, args ...string) (target, error) {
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
	return target{name: name, addr: port.Addr, proxyPid: p.pid()}, nil
}
