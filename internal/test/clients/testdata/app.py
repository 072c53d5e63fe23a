"""Django's cache, or redis-py by hand, with a thread for each caller. app_test.go has the arguments and the requests.

A further argument is the pool's max_connections.
"""
import socket
import sys
import threading

import redis

url, count, library = sys.argv[1], int(sys.argv[2]), sys.argv[3]
pool = {"max_connections": int(sys.argv[4])} if len(sys.argv) > 4 else {}


class RedisPy:
    def __init__(self):
        self.client = redis.Redis.from_url(url, decode_responses=True, **pool)

    def fetch(self, load, key):
        value = self.get(load, key)
        if value is None:
            value = load()
            self.client.set("app:" + key, value, ex=3600)
        return value

    def get(self, _, key):
        return self.client.get("app:" + key)

    def delete(self, _, key):
        self.client.delete("app:" + key)
        return "done"

    def lock(self, _, key):
        return "taken" if self.client.lock("app:" + key, timeout=3600).acquire(blocking=False) else "busy"


class Django:
    def __init__(self):
        import django
        from django.conf import settings
        from django.core.cache import cache

        # Django has had a Redis backend of its own since 4.0.
        if django.VERSION >= (4,):
            backend = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "OPTIONS": pool}
        else:
            backend = {"BACKEND": "django_redis.cache.RedisCache", "OPTIONS": {"CONNECTION_POOL_KWARGS": pool}}
        settings.configure(CACHES={"default": {"LOCATION": url, **backend}}, ALLOWED_HOSTS=["*"], USE_I18N=False)
        self.cache = cache
        cache.has_key("connected")  # Threads that come first together would each make a pool.

    def fetch(self, load, key):
        return self.cache.get_or_set(key, load, 3600)

    def get(self, _, key):
        return self.cache.get(key)

    def set(self, _, key, seconds):
        self.cache.set(key, "page", int(seconds))
        return "done"

    def lock(self, _, key):
        return "taken" if self.cache.add(key, 1, 3600) else "busy"

    def incr_version(self, _, key):
        return self.cache.get(key, version=self.cache.incr_version(key))

    def missing_page(self, _, path):
        from django.http import HttpResponseNotFound
        from django.test import RequestFactory
        from django.views.decorators.cache import cache_page

        view = cache_page(60)(lambda request: HttpResponseNotFound())
        return view(RequestFactory().get(path)).status_code


def serve(fd):
    test = socket.socket(fileno=fd)
    lines = test.makefile()

    def say(line):
        test.sendall(f"{'nil' if line is None else line}\n".encode())

    def load():
        say("load")
        return lines.readline().strip()

    while line := lines.readline():
        verb, *args = line.split()
        try:
            say(getattr(app, verb)(load, *args))
        except Exception as e:
            say(f"error: {e!r}")


app = {"redis-py": RedisPy, "Django": Django}[library]()
for i in range(count):
    threading.Thread(target=serve, args=(3 + i,)).start()
