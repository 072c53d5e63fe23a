package proxy

import (
	"crypto/tls"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// generation is the part of a proxy that Reload replaces. A generation is never modified once it is in force.
type generation struct {
	config  *policy.Config
	sources *source.Set
	tls     *tls.Config // nil for plain connections
}

func (p *Proxy) newGeneration(cfg *policy.Config) (_ *generation, err error) {
	g := &generation{config: cfg}
	// Turning TLS on or off would lock out every client, so that waits for a restart.
	if p.started.TLS != nil {
		if cfg.TLS == nil {
			g.tls = p.current.Load().tls
		} else if g.tls, err = serverTLS(cfg.TLS); err != nil {
			return nil, fmt.Errorf("tls: %w", err)
		}
	}
	if g.sources, err = p.sources.Open(cfg); err != nil {
		return nil, err
	}
	return g, nil
}

// Reload puts the rules, sources and certificates of the configuration that read
// returns in force, with no connection dropped. After an error nothing has changed.
// The outcome is logged and counted, and any setting that needs a restart is named.
func (p *Proxy) Reload(read func() (*policy.Config, error)) error {
	p.reloading.Lock()
	defer p.reloading.Unlock()
	cfg, err := read()
	if err == nil {
		cfg, err = cfg.Indexed()
	}
	if err == nil {
		err = p.apply(cfg)
	}
	if err != nil {
		p.metrics.reloadFailed.Inc()
		p.metrics.reloadFailing.Set(1)
		p.log.Error("the configuration was not reloaded; the previous one stays in force", "error", err)
		return err
	}
	p.metrics.reloaded.Inc()
	p.metrics.reloadFailing.Set(0)
	p.log.Info("reloaded the configuration", "rules", len(cfg.Rules), "sources", len(cfg.Sources))
	pending := needingRestart(p.started, cfg)
	for _, setting := range pending {
		p.log.Warn("a changed setting needs a restart", "setting", setting)
	}
	p.metrics.restartPending.Set(float64(len(pending)))
	return nil
}

func (p *Proxy) apply(cfg *policy.Config) error {
	if p.isClosed() {
		return ErrClosed
	}
	next, err := p.newGeneration(cfg)
	if err != nil {
		return err
	}
	if err := p.redis.Reload(cfg.Redis); err != nil {
		return err
	}
	p.sources.Activate(next.sources)
	p.current.Store(next)
	for _, f := range p.services {
		f.Configure(cfg, next.sources)
	}
	return nil
}

func serverTLS(files *policy.TLS) (*tls.Config, error) {
	certificates, authority, err := wire.ReadTLSFiles(files.Cert, files.Key, files.ClientCA)
	config := &tls.Config{Certificates: certificates, ClientCAs: authority}
	if authority != nil {
		config.ClientAuth = tls.RequireAndVerifyClientCert
	}
	return config, err
}
