# cacheproxy serve --config config.example.yaml
# docs/configuration.md describes every setting. Outside sources and rules, the
# values here are the defaults.

listen: 127.0.0.1:6380      # where clients connect; or unix:/path
admin: 127.0.0.1:9380       # the status page, /metrics, /healthz and /readyz; or off
protected_mode: true        # refuse other hosts while Redis asks for no password
drain_delay: 0              # go on serving this long after SIGTERM, for a load balancer
local_memory: 256MB         # for the in-memory copies of all rules that set local

# TLS towards clients. Relative paths start from this file's folder.
# tls:
#   cert: server.pem
#   key: server-key.pem
#   client_ca: ca.pem       # optional: check clients' certificates

redis:
  # Also rediss:// and unix://. Credentials here serve the proxy's own work;
  # clients still authenticate as themselves.
  url: redis://127.0.0.1:6379
  # password_file: /run/secrets/redis   # in place of a password in the URL; read for each new connection
  # timeout: 4s             # fail after this much silence from Redis. Unset: a minute, or seconds for a dead host
  # With one of these, url gives only credentials, TLS and the database.
  # sentinel: {master: mymaster, addrs: ["127.0.0.1:26379"]}
  # cluster: {addrs: ["127.0.0.1:7000"]}

limits:
  request_size: 1GB
  request_size_before_auth: 16kB
  arguments: 2147483647     # in one command
  inline_length: 64kB
  reply_nesting: 10000
  clients: 65000
  client_buffer: 1GB        # held for one client
  total_buffer: 2GB         # held for all clients

sources:
  shop:
    # Also mysql://app@localhost:3306/shop and sqlite:shop.db. Take a password
    # from the environment: postgres://app:${DB_PASSWORD}@localhost/shop
    url: postgres://app@localhost/shop
    max_concurrent: 8       # statements running at once
    timeout: 4s             # for one query, not its wait for a turn

# The longest prefix wins. A key that fits no rule is relayed untouched.
rules:
  # GET user:42 loads the row on a miss and answers {"id":42,"name":...}.
  - prefix: "user:"
    params: "<id:int>"      # the rest of the key; types are int, uuid and text
    ttl: 5m
    jitter: 1m              # entries live 4 to 6 minutes; the default is 10%
    negative_ttl: 30s       # how long a missing row is remembered; 0 for never
    refresh_ahead: 30s      # a read in an entry's last 30 s reloads it
    stale_for: 2m           # serve it this long past ttl, while it reloads or SQL fails
    # local: 10s            # also keep hot entries in the proxy's memory, at most this long
    load:
      source: shop
      query: SELECT id, name, email FROM users WHERE id = :id
      # Misses that come together become one query.
      batch_query: SELECT id, name, email FROM users WHERE id IN (:id)
    also_invalidate: ["page:profile:<id>"]    # deleted whenever this key is written; "page:<id>:*" would be a group
    # Follow the database's own changes. PostgreSQL needs wal_level = logical, and MySQL a binary log of rows.
    # invalidate_on: auto   # derives from the query which rows matter to which keys

  # GET user:42:orders answers an array of rows, or [].
  - prefix: "user:"
    params: "<id:int>:orders"
    ttl: 1m
    load:
      source: shop
      query: |
        SELECT id, total, placed_at FROM orders
        WHERE user_id = :id ORDER BY placed_at DESC LIMIT 20
      as: rows

  # GET price:7:blue-mug answers one column as it is.
  - prefix: "price:"
    params: "<shop:int>:<sku:text>"
    ttl: 10m
    negative_value: "none"  # answer this, not nil, for a missing row
    load:
      source: shop
      query: SELECT price FROM products WHERE shop_id = :shop AND sku = :sku
      as: raw

  # ZRANGE board:3 0 9 REV loads a sorted set. With as: hash, HGETALL loads a row.
  - prefix: "board:"
    params: "<game:int>"
    ttl: 10m
    on_write: apply         # ZINCRBY updates the cached set; also store and invalidate
    load:
      source: shop
      query: SELECT player, points FROM scores WHERE game_id = :game
      as: zset

  # Cache-aside: with no load, the application fills these keys itself. A prefix alone is safe over any keys.
  - prefix: "page:"
    # hold: 3s              # the longest wait for another reader's fill; the default is 200ms
    # max_loads: 8          # over all proxies, at most this many loads run at once; it needs hold
    # recomputable: true    # no sessions, locks or counters here: drop stale fills, and turn on the next three settings
    # jitter: 20%           # only ever shortens a TTL
    # refresh_ahead: 2s     # one reader refills a hot key this long before it expires
    # nx_is_fill: true      # only if no locks live here: SET NX is then a fill
    # ttl: 1h               # for fills that set no TTL
    # late_fill_ttl: 1s     # the TTL of a fill that may be older than a delete, if it is not dropped

  # An exception inside a shorter prefix: the application keeps these itself.
  - prefix: "price:0:"
    bypass: true

  # LOCK.ACQUIRE and STOCK.TAKE work on keys under no rule too, with these defaults.
  - prefix: "lock:"
    lock:
      ttl: 30s              # the lease when none is given, as by a bare SETNX
      max_hold: 10m         # WATCHDOG renews no longer than this
      replicas: 0           # grant a lock only once so many replicas have it

  - prefix: "stock:"
    stock:
      remember_ids: 24h     # how long an order's ID makes a retry harmless
      record:               # optional: each take and return reaches SQL afterwards
        source: shop
        query: |
          INSERT INTO sales (event, sku, order_id, units)
          VALUES (:event, :key, :order, :units) ON CONFLICT DO NOTHING

  # RATE.TAKE rate:api:alice answers [allowed, remaining, retry_after_ms].
  - prefix: "rate:api:"
    limit: {algorithm: sliding, rate: 100, per: 1m}     # also fixed, and bucket with burst
