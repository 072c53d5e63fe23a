package main

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func findRedis() (string, error) {
	return find(cmp.Or(os.Getenv("CACHEPROXY_REDIS_SERVER"), "redis-server"), "redis-server")
}

func (l *lab) startRedis() (*testenv.Redis, error) {
	if _, err := findRedis(); err != nil {
		return nil, err
	}
	redis, err := testenv.StartRedis()
	if err == nil {
		l.onClose(func() { _ = redis.Close() })
	}
	return redis, err
}

func directTo(redis *testenv.Redis) target {
	return target{name: direct, addr: redis.Addr, redisPid: redis.Pid()}
}

// startRelay starts a Redis, and a proxy in front of it with more configuration.
func (l *lab) startRelay(config string) (*testenv.Redis, *proxy, error) {
	redis, err := l.startRedis()
	if err != nil {
		return nil, nil, err
	}
	p, err := l.startProxy(inFrontOf(redis.Addr) + config)
	if err != nil {
		return nil, nil, err
	}
	p.redisPid = redis.Pid()
	return redis, p, nil
}

// flushing has each of a side's runs start on an empty Redis.
func (l *lab) flushing(redis *testenv.Redis, s side) side {
	s.prepare = func() error { return redis.Client().FlushAll(l.ctx).Err() }
	return s
}

// infoCounter returns a reader of one number in INFO, summed over servers.
func (s *scope) infoCounter(field string, servers ...*testenv.Redis) counter {
	return func() (sum float64, err error) {
		for _, server := range servers {
			info, err := server.Client().Info(s.ctx).Result()
			if err != nil {
				return 0, err
			}
			value, err := parseInfo(info, field)
			if err != nil {
				return 0, err
			}
			sum += value
		}
		return sum, nil
	}
}

func parseInfo(info, field string) (float64, error) {
	for line := range strings.Lines(info) {
		if value, found := strings.CutPrefix(line, field+":"); found {
			return strconv.ParseFloat(strings.TrimSpace(value), 64)
		}
	}
	return 0, fmt.Errorf("INFO has no %s", field)
}
