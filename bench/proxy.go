package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// proxy is a running cacheproxy.
type proxy struct {
	*process
	addr, admin string
	redisPid    int // set by startRelay
}

var adminClient = &http.Client{Timeout: patience}

// inFrontOf is the start of a configuration.
func inFrontOf(redisAddr string) string {
	return fmt.Sprintf("redis: {url: \"redis://%s\"}\n", redisAddr)
}

// startProxy adds listen and admin to config, and waits until the proxy is ready.
func (l *lab) startProxy(config string) (*proxy, error) { return l.startBuild(l.Binary, config) }

// startBuild is startProxy for any binary.
func (s *scope) startBuild(binary, config string) (*proxy, error) {
	listen, listenErr := s.reservePort()
	admin, err := s.reservePort()
	if err := errors.Join(listenErr, err); err != nil {
		return nil, err
	}
	file, err := s.writeFile(".yaml", fmt.Sprintf("listen: %s\nadmin: %s\n%s", listen.Addr, admin.Addr, config))
	if err != nil {
		return nil, err
	}
	started, err := s.startServer(listen.Addr, binary, "--log-level=warn", "serve", "--config", file)
	if err != nil {
		return nil, err
	}
	p := &proxy{process: started, addr: listen.Addr, admin: admin.Addr}
	return p, s.await("the proxy to be ready", func() error {
		if !p.running() {
			return errExited
		}
		return p.get("/readyz", func(io.Reader) error { return nil })
	})
}

// startProxies starts n proxies with one configuration.
func (l *lab) startProxies(n int, config string) (proxies []*proxy, err error) {
	for range n {
		p, err := l.startProxy(config)
		if err != nil {
			return nil, err
		}
		proxies = append(proxies, p)
	}
	return proxies, nil
}

func (p *proxy) target() target {
	return target{name: cacheproxy, addr: p.addr, proxyPid: p.pid(), redisPid: p.redisPid}
}

func (p *proxy) get(path string, read func(io.Reader) error) error {
	response, err := adminClient.Get("http://" + p.admin + path)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(response.Body) // only adds detail to the failure
		return fmt.Errorf("%s: %s: %s", path, response.Status, text)
	}
	return read(response.Body)
}

// counter reads one of the proxy's counters, summed over its labels.
func (p *proxy) counter(name string) counter {
	return func() (value float64, err error) {
		err = p.get("/metrics", func(body io.Reader) (err error) {
			value, err = parseMetric(body, name)
			return err
		})
		return value, err
	}
}

func parseMetric(exposition io.Reader, name string) (sum float64, err error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(exposition)
	if err != nil {
		return 0, err
	}
	if families[name] == nil {
		return 0, fmt.Errorf("the proxy has no metric %s", name)
	}
	for _, series := range families[name].GetMetric() {
		sum += series.GetCounter().GetValue()
	}
	return sum, nil
}
