# Run by `make dist`, which sets VERSION.
version: 2
project_name: cacheproxy

snapshot:
  version_template: "{{ .Env.VERSION }}"

builds:
  - main: ./cmd/cacheproxy
    env: [CGO_ENABLED=0]
    goos: [linux, darwin]
    goarch: [amd64, arm64]
    flags: [-trimpath]
    ldflags: ["-s -w -X main.version={{ .Version }}"]

archives:
  - wrap_in_directory: true
    files:
      - &manual "{*.md,config.example.yaml,docs/**,deploy/*.json,deploy/*.yaml}"
      - deploy/debian/cacheproxy.service

nfpms:
  - formats: [deb]
    maintainer: Cacheproxy maintainers <maintainers@users.noreply.cacheproxy.example>
    section: database
    priority: optional
    description: |-
      Caching proxy that speaks the Redis protocol
      It stands between Redis clients and Redis, loads missing keys from SQL,
      and shields the database from bursts of misses.
    dependencies: [adduser, init-system-helpers, procps]
    recommends: [ca-certificates]
    contents:
      - src: deploy/debian/cacheproxy.service
        dst: /lib/systemd/system/cacheproxy.service
        file_info: {mode: 0644}
      - src: deploy/debian/config.yaml
        dst: /etc/cacheproxy/config.yaml
        type: config
        file_info: {mode: 0644}
      - src: deploy/debian/environment
        dst: /etc/cacheproxy/environment
        type: config
        file_info: {mode: 0600}
      - src: *manual
        dst: /usr/share/doc/cacheproxy
        file_info: {mode: 0644}
    scripts:
      postinstall: deploy/debian/postinst
      preremove: deploy/debian/prerm
      postremove: deploy/debian/postrm

checksum:
  name_template: checksums.txt

release:
  disable: true
