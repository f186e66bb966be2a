import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from trioruntime.cli import main

DEMO = [Path(sysconfig.get_path("scripts"), "trioruntime"), "demo"]
TOTALS = re.compile(
    r"(\S+) sent, (\S+) acknowledged, (\S+) repeated, (\S+) still queued, (\S+) left hidden"
)


def run_demo(*args, **options):
    done = subprocess.run([*DEMO, *args], capture_output=True, text=True, timeout=90, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def numbers(pattern, output):
    found = re.search(pattern, output)
    assert found, output
    return tuple(int(each.replace(",", "")) for each in found.groups())


def row(stage, output):
    """Return how many succeeded and how many failed."""
    return numbers(rf"\n  {stage} +\w+ +(\S+) +(\S+)", output)


@pytest.fixture(scope="module")
def output():
    return run_demo()


@pytest.fixture
def three_lines(tmp_path):
    path = tmp_path / "three.jsonl"
    path.write_bytes(b'\xef\xbb\xbf{"a": 1}\r\n\r\n{"a": 1}\r\n[]')
    return path


def test_every_generated_order_is_handled_once(output):
    assert numbers(TOTALS, output) == (2000, 2000, 0, 0, 0)
    assert row("send", output) == row("acknowledge", output) == (2000, 0)


def test_a_failure_is_shown_and_retried(output):
    assert re.search(r"s  failed .*s  retried .* succeeded on delivery 2\n", output, re.DOTALL)
    assert row("receive", output) == row("convert", output) == (2001, 0)
    assert row("invoke", output) == (2000, 1)


def test_the_stop_lets_running_handlers_finish(output):
    [running] = numbers(r"(\d+) handlers? running", output)
    assert running > 0
    assert numbers(r"(\d+) finished in the drain, (\d+) cancelled", output) == (running, 0)


def test_piped_output_is_short_plain_text(output):
    assert len(output.splitlines()) <= 24
    assert max(map(len, output.splitlines())) <= 80
    assert "\x1b" not in output


@pytest.mark.slow
def test_each_line_of_a_file_is_a_message(three_lines):
    output = run_demo(three_lines)
    assert "3 messages, 18 bytes" in output
    assert numbers(TOTALS, output) == (3, 3, 0, 0, 0)


@pytest.mark.slow
def test_a_single_line_can_come_from_standard_input():
    assert numbers(TOTALS, run_demo("-", input="{}\n")) == (1, 1, 0, 0, 0)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(three_lines):
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([*DEMO, three_lines], stdout=theirs) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux's end of file.
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert re.findall(rb"\]  (\d)/3", shown) == [b"0", b"1", b"2", b"3"]


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["marking", "no-such-profile"])
def test_the_users_aws_settings_are_never_used(tmp_path, three_lines, profile):
    mark, config = tmp_path / "mark", tmp_path / "config"
    config.write_text(f"[profile marking]\ncredential_process = touch {mark}\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        proxies = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy"]
        environment = os.environ | dict.fromkeys([*proxies, "AWS_ENDPOINT_URL"], url)
        environment |= {"AWS_PROFILE": profile, "AWS_CONFIG_FILE": str(config)}
        environment |= {"AWS_REGION": "not a region", "AWS_CA_BUNDLE": str(tmp_path / "gone")}
        del environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"]
        output = run_demo(three_lines, env=environment)
        connected, _, _ = select.select([listener], [], [], 0)
    assert numbers(TOTALS, output) == (3, 3, 0, 0, 0)
    assert not connected
    assert not mark.exists()


@pytest.mark.slow
def test_a_reader_that_hangs_up_causes_no_errors(three_lines):
    ours, theirs = os.pipe()
    os.close(ours)
    with open(theirs, "wb") as pipe:
        done = subprocess.run([*DEMO, three_lines], stdout=pipe, stderr=subprocess.PIPE, timeout=90)
    assert (done.returncode, done.stderr) == (1, b"")


def test_ctrl_c_stops_gracefully_with_every_message_accounted_for():
    with subprocess.Popen(
        DEMO,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test run in the background would pass on its SIG_IGN.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if "failed" in line)
        process.send_signal(signal.SIGINT)
        output = process.stdout.read()
    assert process.returncode == 0
    assert "Traceback" not in output
    sent, deleted, repeated, queued, hidden = numbers(TOTALS, output)
    assert deleted < 2000
    assert deleted + queued + hidden == sent
    assert row("invoke", output) == (deleted, 1)
    assert repeated == 0
    assert hidden <= 1  # The one that failed may be waiting for its retry.


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param("", "holds no messages", id="empty"),
        pytest.param("{}\nsecret\n", "line 2: it is not JSON", id="bad line"),
        pytest.param("1\n" * 10_001 + "never read", "up to 10,000 messages", id="many"),
        pytest.param(f'"{"x" * 1_000_000}"\n' * 17, "16 MiB; try the first 16", id="big"),
    ],
)
def test_a_bad_file_gives_one_line_and_starts_nothing(tmp_path, content, problem):
    path = tmp_path / "in.jsonl"
    if content is not None:
        path.write_text(content)
    result = CliRunner().invoke(main, ["demo", str(path)])
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert problem in line


def test_the_command_loads_nothing_heavy_until_it_is_needed():
    code = "import sys, trioruntime.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "click" in loaded
    assert not {"botocore", "httpx", "msgspec"} & set(loaded)
