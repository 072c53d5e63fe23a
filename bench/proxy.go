package main

import (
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
}

var adminClient = &http.Client{Timeout: patience}

// inFrontOf is the start of a configuration.
func inFrontOf(redisAddr string) string {
	return fmt.Sprintf("redis: {url: \"redis://%s\"}\n", redisAddr)
}

// startProxy adds listen and admin to config, and waits until the proxy is ready.
func (l *lab) startProxy(config string) (*proxy, error) {
	admin, err := l.reservePort()
	if err != nil {
		return nil, err
	}
	p, err := l.launchProxy(admin.Addr, config)
	if err != nil {
		return nil, err
	}
	return p, l.await("the proxy to be ready", func() error {
		if !p.running() {
			return errExited
		}
		return p.get("/readyz", func(io.Reader) error { return nil })
	})
}

func (l *lab) launchProxy(admin, config string) (*proxy, error) {
	port, err := l.reservePort()
	if err != nil {
		return nil, err
	}
	file, err := l.writeFile(".yaml", fmt.Sprintf("listen: %s\nadmin: %s\n%s", port.Addr, admin, config))
	if err != nil {
		return nil, err
	}
	started, err := l.startServer(port.Addr, l.Binary, "--log-level=warn", "serve", "--config", file)
	return &proxy{process: started, addr: port.Addr, admin: admin}, err
}

// startProxies starts one proxy for each configuration.
func (l *lab) startProxies(configs ...string) (proxies []*proxy, err error) {
	for _, config := range configs {
		p, err := l.startProxy(config)
		if err != nil {
			return nil, err
		}
		proxies = append(proxies, p)
	}
	return proxies, nil
}

func (p *proxy) target(name string) target { return target{name: name, addr: p.addr, pid: p.pid()} }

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

// metric returns a counter or gauge, summed over its labels.
func (p *proxy) metric(name string) (value float64, err error) {
	err = p.get("/metrics", func(body io.Reader) (err error) {
		value, err = parseMetric(body, name)
		return err
	})
	return value, err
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
		sum += series.GetCounter().GetValue() + series.GetGauge().GetValue()
	}
	return sum, nil
}

// rise returns how much a counter rises during work.
func rise(counter func() (float64, error), work func() error) (float64, error) {
	before, err := counter()
	if err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	after, err := counter()
	return after - before, err
}

func (p *proxy) counter(name string) func() (float64, error) {
	return func() (float64, error) { return p.metric(name) }
}
