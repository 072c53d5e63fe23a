FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH VERSION
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o /out/cacheproxy ./cmd/cacheproxy

# Alpine brings root certificates, and wget for a health check.
FROM alpine:3
# For a source whose URL names a time zone.
RUN apk add --no-cache tzdata
COPY --from=build /out/cacheproxy /usr/local/bin/cacheproxy
COPY deploy/docker/config.yaml /etc/cacheproxy/config.yaml
# The checkout's umask must not decide whether the proxy can read it.
RUN chmod -R a+rX /etc/cacheproxy
USER 65532:65532
EXPOSE 6380 9380
ENTRYPOINT ["cacheproxy"]
CMD ["serve", "--config", "/etc/cacheproxy/config.yaml"]
