GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT ?= .tools/$(GOLANGCI_LINT_VERSION)/golangci-lint
GORELEASER_VERSION := v2.17.0
GORELEASER ?= .tools/$(GORELEASER_VERSION)/goreleaser
VERSION ?= $(shell deploy/version)
IMAGE := bin/cacheproxy.image.tar
PACKAGES ?= ./...
# The tests with real client libraries and applications are a module of their own.
CLIENTS := internal/test/clients
MODULES := . $(if $(filter ./...,$(PACKAGES)),$(CLIENTS))
NODE_CLIENTS := $(CLIENTS)/testdata
JAVA_APP := $(CLIENTS)/testdata/java
PYTHON_CLIENTS := $(if $(CACHEPROXY_PYTHON),,.tools/python/installed)

# PostgreSQL will not run as root, so this must be a folder that other users can reach.
NEWEST ?= $(or $(TMPDIR),/tmp)/cacheproxy-newest-$(shell id -u)
# On a fresh machine half of the time goes to compiling, which is quicker with no debugging symbols and fewer garbage collections.
# With trimmed paths, several checkouts share what has been compiled.
QUICK_FLAGS := $(GOFLAGS) -trimpath -gcflags=all=-dwarf=false
QUICKLY := GOGC=300 GOFLAGS="$(QUICK_FLAGS)"
# Every package that reaches go-redis compiles thousands of its method wrappers, which takes under half as long without inlining.
# SQLite is C that was translated to Go, and checking each of its pointers is slow.
RACE_FLAGS := '-gcflags=github.com/cacheproxy/cacheproxy/...=-dwarf=false -l' '-gcflags=modernc.org/...=-dwarf=false -d=checkptr=0'
# The tests mostly wait for servers, so more packages run at once than a small machine has cores.
# By default, the race detector makes each program sleep for a second before it exits.
GO_TEST := CACHEPROXY_REQUIRE_SERVERS=1 GORACE=atexit_sleep_ms=0 GOGC=300 GOFLAGS="$(QUICK_FLAGS) $(RACE_FLAGS)" go test -p 4 -race -vet=off -count=1
# The longest start first, so that none of them runs alone at the end.
LONGEST := $(if $(filter ./...,$(PACKAGES)),./internal/cache ./proxy ./internal/changefeed ./internal/test/derived ./internal/test/history)
ORDINARY_TESTS := AllocatesNothing|EveryScheduleOfTheModel
# The tests in these files need Chromium.
BROWSER_TESTS = ^($(shell sed -n 's/^func \(Test[A-Za-z0-9_]*\).*/\1/p' internal/admin/page*_test.go | paste -sd '|' -))$$

.PHONY: build dist image test test-image test-apps test-newest newest-redis newest-sql lint bench servers apps app-packages compiled-apps

build:
	CGO_ENABLED=0 go build -o bin/cacheproxy ./cmd/cacheproxy

# A snapshot needs no tag and no remote, and publishes nothing.
dist: $(GORELEASER)
	VERSION="$(VERSION)" $(GORELEASER) release --snapshot --clean
	set -e; for binary in dist/cacheproxy_linux_*/cacheproxy; do \
		deploy/image $$binary "dist/cacheproxy_$(VERSION)_linux_$$(echo $$binary | cut -d_ -f3).image.tar"; done
	cd dist && shasum -a 256 *.image.tar >>checksums.txt

image:
	CGO_ENABLED=0 GOOS=linux go build -ldflags "-s -w -X main.version=$(VERSION)" -o bin/linux/cacheproxy ./cmd/cacheproxy
	deploy/image bin/linux/cacheproxy $(IMAGE)

test-image: servers
	@scripts/install-packages image
	GOGC=300 GOFLAGS="$(QUICK_FLAGS) $(RACE_FLAGS)" $(MAKE) --no-print-directory image
	CACHEPROXY_IMAGE=$(abspath $(IMAGE)) $(GO_TEST) -run TestTheImage ./deploy

# Go's test cache cannot see that a server has changed, hence -count=1. Vetting is for `make lint`.
# The race detector allocates, and slows the model's exploration, so those tests use an ordinary build. They are left out when PACKAGES is set.
test: servers
	$(GO_TEST) -skip '$(ORDINARY_TESTS)|$(BROWSER_TESTS)' $(LONGEST) $(PACKAGES)
ifeq ($(PACKAGES),./...)
	$(QUICKLY) go test -vet=off -count=1 -run '$(ORDINARY_TESTS)' $(call packages_with,$(ORDINARY_TESTS))
endif

# Whatever needs more than Go and the servers: client libraries, frameworks, whole applications and a browser.
# Java has a run of its own, since its start takes every core, and other libraries would time out meanwhile.
test-apps:
	@$(MAKE) --no-print-directory -j3 compiled-apps apps
	cd $(CLIENTS) && $(GO_TEST) -skip Java ./...
	cd $(CLIENTS) && $(GO_TEST) -run Java ./...
	$(GO_TEST) -run '$(BROWSER_TESTS)' ./internal/admin

# A test whose outcome depends on the server's version ends its name with _redisVersions or _sqlVersions.
test-newest: servers
	@scripts/install-newest $(NEWEST)
	@$(MAKE) --no-print-directory -j2 newest-redis newest-sql

newest-redis:
	CACHEPROXY_REDIS_SERVER=$(NEWEST)/redis/bin/redis-server $(GO_TEST) -run _redisVersions $(call packages_with,_redisVersions)
	CACHEPROXY_REDIS_SERVER=$(NEWEST)/valkey/bin/valkey-server $(GO_TEST) -run _redisVersions $(call packages_with,_redisVersions)

newest-sql:
	CACHEPROXY_POSTGRES_BIN=$(NEWEST)/postgres/bin CACHEPROXY_MYSQL_SERVER=$(NEWEST)/mysql/bin/mysqld \
		$(GO_TEST) -run _sqlVersions $(call packages_with,_sqlVersions)

packages_with = $(sort $(dir $(shell grep -rlE --include='*_test.go' '$(1)' .)))

lint: $(GOLANGCI_LINT)
	@unformatted=$$(gofmt -l $$(go list -f '{{.Dir}}' $(PACKAGES))) && test -z "$$unformatted" || \
		{ echo "Run gofmt -w on:" $$unformatted >&2; exit 1; }
	set -e; for module in $(MODULES); do (cd $$module && $(QUICKLY) go vet $(PACKAGES) && $(QUICKLY) $(abspath $(GOLANGCI_LINT)) run $(PACKAGES)); done

bench: servers
	go run ./bench

servers:
	@scripts/install-packages servers

apps: $(NODE_CLIENTS)/node_modules/.package-lock.json $(PYTHON_CLIENTS) .tools/mediawiki

# On a fresh machine this uses the core that the installs leave idle.
compiled-apps: | servers
	cd $(CLIENTS) && $(GO_TEST) -c -o /dev/null .

# apt-get does one thing at a time.
app-packages: | servers
	@scripts/install-packages apps

.tools/python/installed: $(CLIENTS)/testdata/requirements.txt scripts/install-python
	@scripts/install-python "$(CURDIR)/$(@D)" $<
	@touch $@

.tools/mediawiki: | app-packages
	@scripts/unpack-mediawiki $@

$(NODE_CLIENTS)/node_modules/.package-lock.json: $(NODE_CLIENTS)/package-lock.json | app-packages
	@echo "Installing the Node client libraries with npm ci, in $(NODE_CLIENTS)"
	cd $(NODE_CLIENTS) && npm ci --omit=optional --ignore-scripts --no-audit --no-fund

apps: $(JAVA_APP)/target/classpath

$(JAVA_APP)/target/classpath: $(JAVA_APP)/pom.xml $(wildcard $(JAVA_APP)/src/main/*/* $(JAVA_APP)/src/main/java/shop/*) | app-packages
	@echo "Building the Spring application with Maven, in $(JAVA_APP)"
	cd $(JAVA_APP) && MAVEN_OPTS="$$MAVEN_OPTS -XX:TieredStopAtLevel=1" mvn -B -q compile dependency:build-classpath -Dmdep.outputFile=target/classpath
	@touch $@

.tools/%/golangci-lint:
	$(QUICKLY) GOBIN="$(CURDIR)/$(@D)" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$*

.tools/%/goreleaser:
	$(QUICKLY) GOBIN="$(CURDIR)/$(@D)" go install github.com/goreleaser/goreleaser/v2@$*
