"""Runs `trioruntime run` as a user does, and follows what its processes print."""

import contextlib
import os
import re
import signal
import subprocess
import sysconfig
import threading
from pathlib import Path

COMMAND = Path(sysconfig.get_path("scripts"), "trioruntime")
TIMEOUT = 60

PRELUDE = """\
import contextlib, logging, os, signal, sys, threading, time, trio
from pathlib import Path
from trioruntime import *

def say(*words):
    os.write(1, (" ".join(map(str, [*words, os.getpid()])) + "\\n").encode())

def is_first(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

async def until_exists(name):
    while not Path(name).exists():
        await trio.sleep(0.02)

class Part(Component):
    async def work(self, stopping):
        say("ready")
        await stopping.wait()
        say("draining")
        await self.drain()
        say("drained")

    async def drain(self):
        pass

QUICK = Supervision(restarts=2, backoff=Backoff(0.01))
"""


class Run:
    """The command's process. `lines` holds both of its outputs, and those of its workers."""

    def __init__(self, process):
        self.process = process
        self.lines = []
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def output(self):
        return "".join(self.lines)

    def wait_for(self, pattern, count=1):
        """Wait until *count* lines match, and return what `re.findall` finds in them."""

        def found():
            return re.findall(pattern, self.output, re.MULTILINE)

        with self._changed:
            assert self._changed.wait_for(lambda: len(found()) >= count, TIMEOUT), self.output
        return found()

    def pids(self, word, count):
        """Wait until *word* has been said *count* times, and return the processes that did."""
        return [int(pid) for pid in self.wait_for(rf"^{word} (\d+)$", count)]

    def url(self, name="http"):
        return self.wait_for(rf" {name} is listening at (\S+)")[-1]

    def finish(self, number=None):
        """Return the status, once the output has closed. Every worker has exited by then."""
        if number:
            self.process.send_signal(number)
        self._reader.join(TIMEOUT)
        assert not self._reader.is_alive(), self.output
        return self.process.wait()

    def _read(self):
        for line in self.process.stdout:
            with self._changed:
                self.lines.append(line)
                self._changed.notify_all()


@contextlib.contextmanager
def running(directory, source, *args, prefix=(), env=None):
    """Run *source* as `service:app`, in a process group of its own."""
    (directory / "service.py").write_text(PRELUDE + source)
    with subprocess.Popen(
        [*prefix, COMMAND, "run", "service:app", *args],
        cwd=directory,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as process:
        run = Run(process)
        try:
            yield run
        finally:
            if process.poll() is None:
                # The second of these ends any drain.
                process.send_signal(signal.SIGINT)
                process.send_signal(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                process.kill()
            run.finish()
