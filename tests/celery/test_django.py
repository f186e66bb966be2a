"""Celery's tasks in a Django project, in a process of their own."""

import json
import os
import sys

import pytest
import trio

SETTINGS = """
INSTALLED_APPS = ["orders"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
"""

TASKS = """
from celery import shared_task
from django.db import connection

used = []

@shared_task
def write():
    with connection.cursor() as cursor:
        cursor.execute("CREATE TABLE IF NOT EXISTS rows (n)")
        cursor.execute("INSERT INTO rows VALUES (1)")
    used.append(connection.connection)
"""

MAIN = """
import functools, json, sqlite3, sys
import trio
from celery import Celery
from django.db import transaction
from trioruntime.celery import CeleryTasks
from trioruntime.sqs import Consumer

celery = Celery("project")
celery.autodiscover_tasks()
handler = tasks = CeleryTasks(celery)
if sys.argv[1] == "atomic":
    @functools.wraps(tasks, assigned=())
    def handler(message):
        with transaction.atomic():
            tasks(message)

trio.run(Consumer("celery", handler, concurrency=1, wait_time=1, stop_when_idle=0.5).serve)

def is_closed(connection):
    try:
        connection.cursor()
    except sqlite3.ProgrammingError:
        return True
    return False

[rows] = sqlite3.connect("db.sqlite3").execute("SELECT count(*) FROM rows").fetchone()
print(json.dumps([rows, [is_closed(each) for each in sys.modules["orders.tasks"].used]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("around", "is_closed"), [("nothing", True), ("atomic", False)])
async def test_connections_are_closed_after_each_task_unless_a_transaction_is_around_it(
    shop, url, tmp_path, around, is_closed
):
    (tmp_path / "orders").mkdir()
    for path, text in {"settings.py": SETTINGS, "orders/tasks.py": TASKS, "main.py": MAIN}.items():
        (tmp_path / path).write_text(text)
    for _ in range(2):
        await shop.send(shop.app.signature("orders.tasks.write"))
    environment = os.environ | {"AWS_ENDPOINT_URL": url, "DJANGO_SETTINGS_MODULE": "settings"}
    process = await trio.run_process(
        [sys.executable, "main.py", around], cwd=tmp_path, env=environment, capture_stdout=True
    )
    assert json.loads(process.stdout) == [2, [is_closed, is_closed]]
