"""Many Django threads want one key at once, as stampede_test.go describes.

Arguments: Redis's URL, the number of callers.
"""
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import django
from django.conf import settings
from django.core.cache import cache

url, count = sys.argv[1], int(sys.argv[2])
# Django has had a Redis backend of its own since 4.0.
backend = "django.core.cache.backends.redis.RedisCache" if django.VERSION >= (4,) else "django_redis.cache.RedisCache"
settings.configure(CACHES={"default": {"BACKEND": backend, "LOCATION": url}})
connected = threading.Barrier(count)


def load():
    os.write(1, b"load\n")
    os.read(0, 1)
    return "page"


def call(_):
    cache.has_key("connected")
    connected.wait()
    return cache.get_or_set("home", load, 300)


with ThreadPoolExecutor(count) as pool:
    print(*list(pool.map(call, range(count))), sep="\n")
