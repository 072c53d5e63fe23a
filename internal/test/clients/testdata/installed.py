"""Fails unless this interpreter has what the other programs import."""
import django
import redis

if django.VERSION < (4,):
    import django_redis
