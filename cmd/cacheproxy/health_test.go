package main

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestHealthTellsALiveProxyFromAReadyOne(t *testing.T) {
	t.Parallel()
	redis := testenv.NewRedis(t)
	_, _, listen, admin := serve(t, proxytest.On(redis))
	start(t, "health", "--admin", admin.Addr, "/readyz/redis").exits(0, "redis: ok")

	redis.Kill()
	start(t, "health", "--admin", admin.Addr).exits(0, "ok")
	start(t, "health", "--admin", admin.Addr, "/readyz/redis").exits(1, "503*redis: ")
	start(t, "health", "--admin", admin.Addr, "/readyz").exits(1, "503*redis: ")

	start(t, "health", "--admin", listen.Addr).exits(1, "not its listen")
	start(t, "health", "--admin", testenv.NewPort(t).Addr).exits(1, "no proxy answers")
}
