package source

import (
	"context"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// watch looks for a failover until ctx ends. Loads look too, but a key that is wrongly cached causes no further load.
func (src *source) watch(ctx context.Context) {
	for wake.Sleep(ctx, askPause) {
		if ask, dial := src.shared.servers.doubts(); ask || dial {
			// A failure is for loads and health checks to report.
			_ = src.checker().run(ctx, src.settings.Timeout, src.pool.review)
		}
	}
}

// review asks each server that has not been asked lately, and then sees where the name leads if that is in doubt.
func (p *pool) review(ctx context.Context) error {
	for conn := p.takeDue(); conn != nil; conn = p.takeDue() {
		if ctx.Err() != nil || !p.verify(ctx, conn) || !p.push(conn) {
			p.close(conn)
		}
	}
	if _, dial := p.servers.doubts(); !dial {
		return nil
	}
	conn, err := p.connect(ctx)
	if err == nil {
		p.close(conn)
	}
	return err
}

// takeDue takes an idle connection whose server has been left, or is due to be asked. It returns nil if there is none.
func (p *pool) takeDue() *pooledConn {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, conn := range slices.Backward(p.idle) {
		if at := p.servers.state(conn.server); at.left || time.Since(at.asked) >= askPause {
			p.idle = slices.Delete(p.idle, i, i+1)
			return conn
		}
	}
	return nil
}
