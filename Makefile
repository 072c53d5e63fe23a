GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT ?= .tools/$(GOLANGCI_LINT_VERSION)/golangci-lint
GORELEASER_VERSION := v2.17.0
GORELEASER ?= .tools/$(GORELEASER_VERSION)/goreleaser
VERSION ?= $(shell deploy/version)
PACKAGES ?= ./...
NODE_CLIENTS := internal/clienttest/testdata

.PHONY: build dist test lint bench servers clients

build:
	CGO_ENABLED=0 go build -o bin/cacheproxy ./cmd/cacheproxy

# A snapshot needs no tag and no remote, and publishes nothing.
dist: $(GORELEASER)
	VERSION="$(VERSION)" $(GORELEASER) release --snapshot --clean

# Go's test cache cannot see that a server has changed, hence -count=1. Vetting is for `make lint`.
test: servers clients
	CACHEPROXY_REQUIRE_SERVERS=1 go test -race -vet=off -count=1 $(PACKAGES)

lint: $(GOLANGCI_LINT)
	@unformatted=$$(gofmt -l $$(go list -f '{{.Dir}}' $(PACKAGES))) && test -z "$$unformatted" || \
		{ echo "Run gofmt -w on:" $$unformatted >&2; exit 1; }
	go vet $(PACKAGES)
	$(GOLANGCI_LINT) run $(PACKAGES)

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
