"""Runs programs in the directory `project`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import sqlalchemy

PROJECT = Path(__file__).with_name("project")
POSTGRESQL = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}


def settings_for(url):
    url = sqlalchemy.make_url(url)
    if url.drivername == "sqlite":
        return {"NAME": url.database}
    login = {"HOST": url.host, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}
    return {**POSTGRESQL, **login, "NAME": url.database}


def options_for(database, **variables):
    """Return the keywords for `subprocess`."""
    variables.update(SHOP_DATABASE=json.dumps(database), DJANGO_SETTINGS_MODULE="settings")
    return {
        "cwd": PROJECT,
        "env": {**os.environ, **variables},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }


def python(database, *arguments, status=0, **variables):
    """Run Python to its end, and return what it printed."""
    ended = subprocess.run([sys.executable, *arguments], **options_for(database, **variables))
    assert ended.returncode == status, ended.stdout
    return ended.stdout
