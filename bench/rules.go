package main

import (
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// source declares the source "db" with its default settings.
func source(url string) string { return fmt.Sprintf("sources: {db: {url: %q}}\n", url) }

// patientSource is a source whose queries do not time out on a busy machine.
func patientSource(url string) string {
	return fmt.Sprintf("sources: {db: {url: %q, timeout: %v}}\n", url, patience)
}

// rule returns a rule in YAML's flow style.
func rule(prefix string, settings ...string) string {
	return "{" + strings.Join(append([]string{fmt.Sprintf("prefix: %q", prefix)}, settings...), ", ") + "}"
}

func rules(list ...string) string { return "rules: [" + strings.Join(list, ", ") + "]\n" }

// loadedBy returns the settings of a read-through rule whose keys end in an id of the type param.
func loadedBy(query, param string) string {
	return fmt.Sprintf("params: '<id:%s>', ttl: 1h, load: {source: db, as: raw, query: %q}", param, query)
}

// emptySource declares a database without tables, for read-through rules under which a load is a failure.
func (l *lab) emptySource() (string, error) {
	file, err := l.writeFile(".db", "") // SQLite takes an empty file for a database.
	return source("sqlite:" + file), err
}

// ruleKind is the kind of rule that covers keyPrefix.
type ruleKind string

const (
	noRule       ruleKind = "no rule"
	barePrefix   ruleKind = "a bare prefix"
	recomputable ruleKind = "recomputable"
	readThrough  ruleKind = "read-through"
)

// startUnder starts a Redis, and a proxy with one rule of a kind.
func (l *lab) startUnder(kind ruleKind) (*testenv.Redis, *proxy, error) {
	switch kind {
	case barePrefix:
		return l.startRelay(rules(rule(keyPrefix)))
	case recomputable:
		return l.startRelay(rules(rule(keyPrefix, "recomputable: true")))
	case readThrough:
		db, err := l.emptySource()
		if err != nil {
			return nil, nil, err
		}
		return l.startRelay(db + rules(rule(keyPrefix, loadedBy(itemQuery, "int"))))
	default:
		return l.startRelay("")
	}
}
