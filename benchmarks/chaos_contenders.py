"""How the chaos benchmark starts each contender, and what each expects a message to look like."""

import base64
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import handlers
from .chaos_job import CONCURRENCY, QUEUE
from .harness import BenchmarkError, peers_python


@dataclass(frozen=True)
class Contender:
    arguments: str  # To `python -m`.
    python: Callable[[], str | Path] = lambda: sys.executable
    body: Callable[[int], str] = str
    number: Callable[[str], int] = int  # The inverse of *body*.

    def command(self) -> list[str]:
        """Return the command, once its environment is built."""
        return [str(self.python()), "-m", *self.arguments.split()]


def fanferro_python() -> Path:
    if found := handlers.find_interpreter(handlers.INTERPRETERS):
        return handlers.shared_python(*found)
    raise BenchmarkError(
        "fanferro needs Python 3.12 or later. Put one on PATH, or use --contender."
    )


def pack(value: object) -> str:
    return base64.b64encode(json.dumps(value).encode()).decode()


def unpack(body: str) -> Any:
    return json.loads(base64.b64decode(body))


def taskiq_body(number: int) -> str:
    call = {"task_name": "handle", "labels": {}, "args": [number], "kwargs": {}}
    return json.dumps({"task_id": str(number), **call})


def dramatiq_body(number: int) -> str:
    call = {"queue_name": QUEUE, "actor_name": "handle", "args": [number], "kwargs": {}}
    return pack({"message_id": str(number), "options": {}, **call})


def celery_body(number: int) -> str:
    """Return a task in version 2 of Celery's protocol, inside kombu's envelope."""
    return pack(
        {
            "body": pack([[number], {}, {}]),
            "content-encoding": "utf-8",
            "content-type": "application/json",
            "headers": {"lang": "py", "task": "handle", "id": str(number)},
            "properties": {
                "body_encoding": "base64",
                "delivery_info": {"exchange": "", "routing_key": QUEUE},
                "delivery_tag": str(number),
            },
        }
    )


CONTENDERS = {
    "trioruntime": Contender("benchmarks.contenders.chaos_ours"),
    "boto3": Contender("benchmarks.contenders.chaos_boto3", peers_python),
    "taskiq-aio-sqs": Contender(
        "taskiq worker benchmarks.contenders.chaos_taskiq:broker "
        f"--workers=1 --max-async-tasks={CONCURRENCY}",
        peers_python,
        body=taskiq_body,
        number=lambda body: json.loads(body)["args"][0],
    ),
    "celery": Contender(
        "celery --quiet --app=benchmarks.contenders.chaos_celery worker "
        f"--concurrency={CONCURRENCY}",
        body=celery_body,
        number=lambda body: int(unpack(body)["headers"]["id"]),
    ),
    "dramatiq": Contender(
        f"dramatiq benchmarks.contenders.chaos_dramatiq --processes=1 --threads={CONCURRENCY}",
        peers_python,
        body=dramatiq_body,
        number=lambda body: unpack(body)["args"][0],
    ),
    "fanferro": Contender(
        "benchmarks.contenders.chaos_fanferro",
        fanferro_python,
        body=lambda number: json.dumps({"number": number}),
        number=lambda body: json.loads(body)["number"],
    ),
    "control: acks first": Contender("benchmarks.contenders.chaos_ours --ack-first"),
}
