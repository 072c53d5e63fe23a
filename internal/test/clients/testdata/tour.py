"""Takes redis-py on the tour of tour_test.go. Argument: Redis's URL."""
import sys

import redis


def report(step, *results):
    texts = (r.decode() if isinstance(r, bytes) else "nil" if r is None else r for r in results)
    print(step, *texts)


client = redis.Redis.from_url(sys.argv[1])
report("handshake", client.ping() and "PONG")
report("pipeline", *client.pipeline(transaction=False).incr("n").get("user:1").incr("n").execute())
# This is the default pipeline: it uses MULTI.
report("transaction", *client.pipeline().incr("n").get("user:2").incr("n").execute())
report("script", client.register_script("return redis.call('INCRBY', KEYS[1], ARGV[1])")(["n"], [10]))

subscriber = client.pubsub()
subscriber.subscribe("news")
messages = subscriber.listen()
next(messages)  # the confirmation
client.publish("news", "hello")
report("subscription", next(messages)["data"])

report("read-through", client.get("user:3"), client.get("user:404"))
