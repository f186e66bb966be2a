import os
from pathlib import Path

SECRET_KEY = os.environ.get("SECRET_KEY", "for development only")
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "shop.urls"
INSTALLED_APPS = ["trioruntime.django", "shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).with_name("shop.sqlite3"),
        "CONN_MAX_AGE": 600,
        # Several processes write, so each transaction waits for the write lock when it begins.
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}
