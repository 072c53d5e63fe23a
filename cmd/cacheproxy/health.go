package main

import (
	"context"
	"io"
)

type healthCommand struct {
	adminFlag
	Probe string `arg:"" optional:"" default:"/healthz" enum:"/healthz,/readyz/redis,/readyz" help:"/healthz: the proxy runs. /readyz/redis: Redis answers too. /readyz: so does every source and feed. By default /healthz."`
}

func (*healthCommand) Help() string {
	return `Use /healthz for liveness, and /readyz/redis for readiness. Use /readyz only to verify a rollout, since a database outage fails it
on every proxy at once. Both of the latter also fail while the proxy is shutting down.`
}

func (h *healthCommand) Run(ctx context.Context, out io.Writer) error {
	report, err := h.get(ctx, h.Probe)
	if err != nil {
		return err
	}
	_, err = io.WriteString(out, report)
	return err
}
