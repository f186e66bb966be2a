"""examples/django_shop, as its README runs it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import trio

from tests.process.watching import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "examples/django_shop"


@pytest.fixture
def project(tmp_path):
    ignored = shutil.ignore_patterns("shop.sqlite3*")
    return shutil.copytree(EXAMPLE, tmp_path / "django_shop", ignore=ignored)


def test_one_command_serves_orders_and_ships_those_that_commit(project):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {"PORT": "0", "LOCAL_AWS_PORT": "0"}
    log = ""

    def read_until(pattern):
        nonlocal log
        while not (found := re.search(pattern, log)):
            line = shop.stdout.readline()
            assert line, log
            log += line
        return found

    def order(quantity):
        return client.post("/orders", data={"product": "tea", "quantity": quantity})

    def shipments():
        return [client.get(f"/orders/{each}").json()["shipments"] for each in accepted]

    with subprocess.Popen([sys.executable, project / "run.py"], env=environment, **options) as shop:
        try:
            with httpx.Client(base_url=read_until(r"Listening at: (\S+)")[1], timeout=60) as client:
                read_until("shop started")
                answers = [order(quantity) for quantity in (500, 60, 60, "many", 40)]
                assert [each.status_code for each in answers] == [409, 202, 409, 400, 202]
                accepted = [each.json()["id"] for each in answers if each.is_success]
                trio.run(until, lambda: all(shipments()))
                assert shipments() == [1, 1]
        finally:
            shop.send_signal(signal.SIGINT)
        log += shop.stdout.read()
    assert shop.returncode == 0, log
    assert "shop stopped" in log
    assert not re.search("WARNING|ERROR|Traceback", log), log


@pytest.mark.parametrize("command", ["-m pytest", "manage.py makemigrations --check --dry-run"])
def test_its_own_checks_pass(project, command):
    ended = subprocess.run([sys.executable, *command.split()], cwd=project, capture_output=True)
    assert ended.returncode == 0, ended.stdout.decode() + ended.stderr.decode()
