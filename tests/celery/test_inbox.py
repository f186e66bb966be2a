"""`inbox.once(CeleryTasks(app))` on Django's database, under `trioruntime run --local`."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

SETTINGS = """
INSTALLED_APPS = ["trioruntime.django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
"""

WORKER = """
import os, sys
import boto3
from celery import Celery, signals
from django.core.management import call_command
from django.db import connection
from tests.samples.runner import refuse_other_hosts
from trioruntime import App
from trioruntime.celery import CeleryTasks
from trioruntime.django import DjangoDatabase
from trioruntime.outbox import Inbox
from trioruntime.sqs import Consumer

# The broker names no endpoint, so it must take the one that --local has set.
sys.addaudithook(refuse_other_hosts)
celery = Celery("project", broker="sqs://")

@celery.task(bind=True, name="write")
def write(self, label):
    connection.cursor().execute("INSERT INTO rows VALUES (%s)", [f"{label} {self.request.retries}"])
    if label == "fails":
        raise ValueError
    if label == "retries" and not self.request.retries:
        raise self.retry(countdown=0)

@signals.worker_shutdown.connect
def note_the_stop(**_):
    print("Celery's shutdown signal")

def create_app():
    call_command("migrate", verbosity=0)
    connection.cursor().execute("CREATE TABLE rows (label)")
    write.delay("copied")
    sqs = boto3.client("sqs")
    url = sqs.get_queue_url(QueueName="celery")["QueueUrl"]
    [first] = sqs.receive_message(QueueUrl=url, VisibilityTimeout=0)["Messages"]
    sqs.send_message(QueueUrl=url, MessageBody=first["Body"])
    write.delay("fails")
    write.delay("retries")
    inbox = Inbox(db := DjangoDatabase())
    handler = inbox.once(CeleryTasks(celery), key=lambda message: message.raw)
    return App(db, inbox, Consumer("celery", handler, wait_time=1, stop_when_idle=1))
"""


@pytest.mark.slow
def test_an_inbox_keeps_celerys_hooks_and_a_bare_broker_finds_the_local_aws(tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS)
    (tmp_path / "worker.py").write_text(WORKER)
    run = [Path(sys.executable).with_name("trioruntime"), "run", "worker:create_app"]
    variables = {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": str(Path(__file__).parents[2])}
    ended = subprocess.run(
        [*run, "--local", "--port", "0"],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert "Celery's shutdown signal" in ended.stdout
    with closing(sqlite3.connect(tmp_path / "db.sqlite3")) as db:
        rows = [label for (label,) in db.execute("SELECT label FROM rows ORDER BY 1")]
    assert rows == ["copied 0", "retries 0", "retries 1"]
