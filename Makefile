GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT ?= .tools/$(GOLANGCI_LINT_VERSION)/golangci-lint
GORELEASER_VERSION := v2.17.0
GORELEASER ?= .tools/$(GORELEASER_VERSION)/goreleaser
VERSION ?= $(shell deploy/version)
PACKAGES ?= ./...
# The tests with real client libraries are a module of their own. They are left out when PACKAGES names some packages.
CLIENTS := internal/test/clients
MODULES := . $(if $(filter ./...,$(PACKAGES)),$(CLIENTS))
NODE_CLIENTS := $(CLIENTS)/testdata

# PostgreSQL will not run as root, so this must be a folder that other users can reach.
NEWEST ?= $(or $(TMPDIR),/tmp)/cacheproxy-newest-$(shell id -u)
# The tests mostly wait for servers, so more packages run at once than a small machine has cores.
# Every package that reaches go-redis compiles thousands of its method wrappers, which takes under half as long without inlining.
GO_TEST := CACHEPROXY_REQUIRE_SERVERS=1 GOFLAGS="$(GOFLAGS) -gcflags=github.com/cacheproxy/cacheproxy/...=-l" go test -p 4 -race -vet=off -count=1

.PHONY: build dist test test-newest lint bench servers clients

build:
	CGO_ENABLED=0 go build -o bin/cacheproxy ./cmd/cacheproxy

# A snapshot needs no tag and no remote, and publishes nothing.
dist: $(GORELEASER)
	VERSION="$(VERSION)" $(GORELEASER) release --snapshot --clean

# Go's test cache cannot see that a server has changed, hence -count=1. Vetting is for `make lint`.
# What the proxy learns from real times is tested with the machine to itself, and allocations are counted in an ordinary build.
test: servers clients
	set -e; for module in $(MODULES); do (cd $$module && $(GO_TEST) -skip 'AllocatesNothing|BarePrefixHelps' $(PACKAGES)); done
	$(GO_TEST) -run BarePrefixHelps ./internal/test/cacheaside
	go test -vet=off -count=1 -run AllocatesNothing $(call packages_with,AllocatesNothing)

# A test whose outcome depends on the server's version ends its name with _redisVersions or _sqlVersions.
test-newest: servers
	@scripts/install-newest $(NEWEST)
	CACHEPROXY_REDIS_SERVER=$(NEWEST)/redis/bin/redis-server $(GO_TEST) -run _redisVersions $(call packages_with,_redisVersions)
	CACHEPROXY_REDIS_SERVER=$(NEWEST)/valkey/bin/valkey-server $(GO_TEST) -run _redisVersions $(call packages_with,_redisVersions)
	CACHEPROXY_POSTGRES_BIN=$(NEWEST)/postgres/bin CACHEPROXY_MYSQL_SERVER=$(NEWEST)/mysql/bin/mysqld \
		$(GO_TEST) -run _sqlVersions $(call packages_with,_sqlVersions)

packages_with = $(sort $(dir $(shell grep -rl --include='*_test.go' '$(1)' .)))

lint: $(GOLANGCI_LINT)
	@unformatted=$$(gofmt -l $$(go list -f '{{.Dir}}' $(PACKAGES))) && test -z "$$unformatted" || \
		{ echo "Run gofmt -w on:" $$unformatted >&2; exit 1; }
	set -e; for module in $(MODULES); do (cd $$module && go vet $(PACKAGES) && $(abspath $(GOLANGCI_LINT)) run $(PACKAGES)); done

bench: servers
	go run ./bench

servers:
	@scripts/install-packages servers

clients: | servers
	@scripts/install-packages clients
	@$(MAKE) --no-print-directory -s $(NODE_CLIENTS)/node_modules/.package-lock.json

$(NODE_CLIENTS)/node_modules/.package-lock.json: $(NODE_CLIENTS)/package-lock.json
	@echo "Installing the Node client libraries with npm ci, in $(NODE_CLIENTS)"
	cd $(NODE_CLIENTS) && npm ci --omit=optional --ignore-scripts --no-audit --no-fund

.tools/%/golangci-lint:
	GOBIN="$(CURDIR)/$(@D)" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$*

.tools/%/goreleaser:
	GOBIN="$(CURDIR)/$(@D)" go install github.com/goreleaser/goreleaser/v2@$*
