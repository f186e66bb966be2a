"""These tests run under pytest-django, as a user's do. tests/django/test_suite.py starts them."""

import django
import pytest
from django.conf import settings
from django.db import connection

from tests.postgres_server import PASSWORD, running_postgres

collect_ignore = ["test_tasks.py"] if django.VERSION < (6, 0) else []


@pytest.fixture(scope="session")
def server():
    if connection.vendor != "postgresql":
        yield None
        return
    with running_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def django_db_modify_db_settings(server):
    if server:
        address = {"HOST": "127.0.0.1", "PORT": server.port, "USER": "tests", "PASSWORD": PASSWORD}
        settings.DATABASES["default"].update(address)


@pytest.fixture
def postgres(server):
    return server or pytest.skip("This needs PostgreSQL")
