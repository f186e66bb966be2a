"""Looks at other processes, which can only be polled."""

import subprocess

import trio


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def pids_in(file):
    return [int(line) for line in file.read_text().split()] if file.exists() else []


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.02)
