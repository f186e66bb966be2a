"""Runs the tests in project/suite. To run some alone, call pytest in `project`."""

import os

import django
import pytest

from tests.django.projects import POSTGRESQL, python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_suite_passes_on_sqlite_in_memory():
    python({}, "-m", "pytest")


def test_the_suite_passes_on_a_sqlite_file_without_migrations(tmp_path):
    database = {
        "TEST": {"NAME": str(tmp_path / "db")},
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
    python(database, "-m", "pytest", "--no-migrations")


@pytest.mark.usefixtures("postgres")
def test_the_suite_passes_on_postgresql_without_time_zones():
    python(POSTGRESQL, "-m", "pytest", SHOP_USE_TZ="false")


@pytest.mark.skipif(not os.environ.get("NEEDS_DJANGO_6"), reason="`make test-django` runs this")
def test_the_tests_of_tasks_are_not_left_out():
    assert django.VERSION >= (6, 0)
