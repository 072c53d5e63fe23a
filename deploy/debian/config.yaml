# As installed, the proxy relays to the Redis on this host and has no rules.
# /usr/share/doc/cacheproxy/config.example.yaml shows sources and rules.
# Keep passwords in /etc/cacheproxy/environment, and write ${NAME} for them here.
# After a change: systemctl reload cacheproxy

listen: 127.0.0.1:6380      # or unix:/run/cacheproxy/cacheproxy.sock
admin: 127.0.0.1:9380

redis:
  url: redis://127.0.0.1:6379
