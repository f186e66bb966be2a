import subprocess
import sys
from pathlib import Path

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from benchmarks import chaos_contenders, handlers, restarts, scale, workers
from benchmarks.contenders.floor_handlers import SigningConnection
from benchmarks.workload import Workload


def test_the_floor_signs_a_request_as_botocore_does(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    head, body = SigningConnection.encode(b"ReceiveMessage", b"{}").split(b"\r\n\r\n")
    headers = dict(line.split(":", 1) for line in head.decode().splitlines()[1:])
    authorization = headers.pop("authorization")
    del headers["content-length"]
    request = AWSRequest("POST", "http://127.0.0.1:9/", headers, body)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials("id", "secret"), "sqs", "us-east-1")
    to_sign = signer.string_to_sign(request, signer.canonical_request(request))
    assert authorization.endswith(f"Signature={signer.signature(to_sign, request)}")


@pytest.mark.parametrize("name", chaos_contenders.CONTENDERS)
def test_the_chaos_benchmark_finds_a_jobs_number_in_each_contenders_message(name):
    contender = chaos_contenders.CONTENDERS[name]
    assert contender.number(contender.body(42)) == 42


@pytest.mark.slow
def test_the_consume_benchmark_still_runs_and_prints_its_table():
    arguments = "-m benchmarks.consume --messages 50 --rounds 1 -c trioruntime -c floor"
    command, root = [sys.executable, *arguments.split()], Path(__file__).parents[1]
    table = subprocess.check_output(command, cwd=root, text=True)
    assert "| trioruntime" in table
    assert "| floor" in table


@pytest.mark.slow
def test_without_a_newer_python_the_handlers_benchmark_runs_ours_and_says_why(monkeypatch, capsys):
    monkeypatch.setattr(handlers, "INTERPRETERS", ())
    handlers.run(list(handlers.TARGETS), Workload(messages=50), rounds=1)
    table = capsys.readouterr().out
    assert all(f"| {kind} " in table for kind in ("trio", "asyncio", "def"))
    assert "| floor µs/message" in table
    assert "fanferro was skipped: it needs Python 3.12" in table


@pytest.mark.slow
def test_the_scale_benchmark_still_runs_and_prints_its_table(monkeypatch, capsys):
    monkeypatch.delitem(scale.PROGRAMS, scale.PEER)
    monkeypatch.setattr(scale, "CONCURRENCIES", (10, 20))
    scale.run(seconds=0.1, rounds=1)
    assert "Share of ideal at 20" in capsys.readouterr().out


@pytest.mark.slow
def test_the_workers_benchmark_still_runs_and_prints_its_table(capsys):
    workers.run(messages=20, rounds=1, steps=1000)
    assert "| Two workers" in capsys.readouterr().out


@pytest.mark.slow
def test_a_rolling_restart_loses_no_message_and_fails_no_request():
    result = restarts.trial(restarts.restart, 1)
    assert result.accepted
    assert (result.lost, result.failures) == (0, [])


@pytest.mark.slow
def test_a_killed_worker_loses_no_message():
    result = restarts.trial(restarts.kill, 2)
    assert result.accepted
    assert result.lost == 0
