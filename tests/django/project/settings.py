"""The variable SHOP_DATABASE holds the database's settings, as JSON."""

import json
import os

import django

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "shop.urls"
INSTALLED_APPS = ["trioruntime.django", "shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = os.environ.get("SHOP_USE_TZ") != "false"

SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
DATABASES = {
    "default": {**SQLITE, **json.loads(os.environ.get("SHOP_DATABASE", "{}"))},
    "other": dict(SQLITE),
}

if django.VERSION >= (6, 0):
    TASKS = {
        "default": {
            "BACKEND": "trioruntime.django.TaskBackend",
            "QUEUES": ["default", "mail", "ledger"],
            "OPTIONS": {
                "queues": {
                    "default": "shop-jobs",
                    "mail": {"queue": "shop-mail", "concurrency": 1},
                    "ledger": {"queue": "shop-ledger.fifo", "dead_letter": None},
                },
                "consumer": {"dead_letter": "shop-dead", "retry": 0, "finish_polls": False},
            },
        },
        "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
    }
