# The image's own configuration: a relay to REDIS_URL. Mount a folder over /etc/cacheproxy to replace it.
# No client is local to a container, so protected mode lets clients in only if Redis asks for a password.
listen: 0.0.0.0:6380
admin: 0.0.0.0:9380

redis:
  url: ${REDIS_URL}
