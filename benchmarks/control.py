"""Start the benchmarks' SQS server, fill its queue and read what it counted."""

import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from .harness import REPLY_TIMEOUT, Child, Program, child_environment, run_child


@dataclass(frozen=True)
class Counts:
    requests: dict[str, int]  # By operation, since the server started.
    added: int  # Messages loaded or sent.
    deleted: int  # Distinct messages.
    seconds: float  # From the load to the latest delete.


@dataclass(frozen=True)
class Spent:
    requests: float  # An open poll counts as the share of its wait that has passed.
    at: float  # Seconds on the monotonic clock.


@dataclass(frozen=True)
class LogCounts:
    puts: int  # Those that met an outage included.
    lines: int  # Accepted.
    distinct: int


@dataclass(frozen=True)
class SqsServer:
    process: Child
    environment: dict[str, str]  # Points a child's AWS clients at this server.
    client: httpx.Client

    def load(self, messages: int, *, body_size: int) -> None:
        """Make *messages* orders visible, all at once."""
        self._call("Load", Messages=messages, BodySize=body_size)

    def send_stamped(self, *, body_size: int) -> None:
        """Make one order visible, with the time on the monotonic clock as its ID."""
        self._call("SendStamped", BodySize=body_size)

    def requests_spent(self) -> Spent:
        return Spent(**self._call("RequestsSpent"))

    def hold_time_p99(self) -> float:
        """Return the 99th percentile of the seconds from a message's receive to its delete."""
        return float(self._call("HoldTime")["p99"])

    def counts(self, *, wait: float = 0) -> Counts:
        """Return the counts as soon as every message is deleted, or else after *wait* seconds."""
        return Counts(**self._call("Counts", WaitTimeSeconds=wait))

    def start_log_outage(self, kind: str) -> None:
        """Make every later PutLogEvents fail. *kind* is one of `log_sink.OUTAGES`."""
        self._call("LogOutage", Kind=kind)

    def log_counts(self) -> LogCounts:
        return LogCounts(**self._call("LogCounts"))

    def _call(self, operation: str, **request: object) -> Any:
        headers = {"X-Amz-Target": f"Control.{operation}"}
        return self.client.post("/", headers=headers, json=request).raise_for_status().json()


@contextmanager
def run_sqs_server(*, latency: float = 0, tls: bool = False) -> Iterator[SqsServer]:
    """Run a server with an empty queue, in a process of its own, until the block ends."""
    with tempfile.TemporaryDirectory() as directory:
        ca_bundle = Path(directory, "ca.pem") if tls else None
        args = [f"--latency={latency}", *([f"--ca-bundle={ca_bundle}"] if tls else [])]
        with run_child(
            Program("benchmarks.server"), *args, environment=child_environment()
        ) as process:
            url = process.details["url"]
            trust = ssl.create_default_context(cafile=ca_bundle)
            with httpx.Client(
                base_url=url, verify=trust, trust_env=False, timeout=REPLY_TIMEOUT
            ) as client:
                yield SqsServer(process, child_environment(url, ca_bundle), client)
