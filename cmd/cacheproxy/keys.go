package main

import (
	"errors"
	"fmt"
	"log/slog"

	"github.com/cacheproxy/cacheproxy/internal/maintain"
	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// keysHelp ends the help of each command that calls keysFlags.with.
const keysHelp = `

It connects to Redis and the sources itself, so it needs no running proxy. It cannot use a custom source.`

// keysFlags are the flags of the commands that work on cached keys.
type keysFlags struct {
	Config string `short:"c" required:"" placeholder:"FILE" help:"The configuration."`
	DB     *uint  `name:"db" placeholder:"N" help:"The Redis database. By default that of redis.url."`
}

func (f keysFlags) database(cfg *policy.Config) int {
	if f.DB != nil {
		return int(*f.DB)
	}
	return cfg.Redis.DB
}

// with reads the configuration, connects to Redis and the sources, and runs work.
func (f keysFlags) with(work func(cfg *policy.Config, keys maintain.Keys, db int) error) error {
	cfg, err := policy.ReadFile(f.Config, policy.Overrides{})
	if err != nil {
		return err
	}
	db := f.database(cfg)
	if cfg.Redis.Cluster != nil && db != 0 {
		return errors.New("--db: a Cluster has only database 0")
	}
	// These queries come on top of the proxies' own, so they leave most of the database to live misses.
	for _, source := range cfg.Sources {
		source.MaxConcurrent = max(source.MaxConcurrent/4, 1)
	}
	for _, rule := range cfg.Rules {
		rule.Local = 0 // Nobody reads from this process, so Redis need not tell it of changes.
	}
	options := proxy.Options{Logger: slog.New(slog.DiscardHandler)}
	return proxy.Maintain(cfg, options, func(keys maintain.Keys) error { return work(cfg, keys, db) })
}

// keyRate is a flag's number of keys a second.
type keyRate int

func (r keyRate) Validate() error {
	if r < 1 {
		return fmt.Errorf("%d is not a rate: write 1 or more keys a second", r)
	}
	return nil
}
