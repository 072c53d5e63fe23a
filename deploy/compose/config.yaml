# The proxy of compose.yaml. It listens on the container's every address; the host publishes only on loopback.
# Protected mode stays on, and lets clients in because Redis asks for a password.
listen: 0.0.0.0:6380
admin: 0.0.0.0:9380

redis:
  url: redis://:${REDIS_PASSWORD}@redis:6379

sources:
  shop:
    url: postgres://app:${DB_PASSWORD}@postgres:5432/shop

rules:
  - prefix: "user:"
    params: "<id:int>"
    ttl: 5m
    load:
      source: shop
      query: SELECT id, name, email FROM users WHERE id = :id
      batch_query: SELECT id, name, email FROM users WHERE id IN (:id)
    invalidate_on:
      - {source: shop, table: users, key: "user:<id>"}
