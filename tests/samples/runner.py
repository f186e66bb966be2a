"""Runs the Python blocks of one page in the current directory, as a reader would.

`python -m tests.samples.runner PAGE` is started by `tests/test_samples.py`. It patches classes and
replaces `__main__`, so it needs a process of its own.
"""

import functools
import logging
import os
import sys
import types
from pathlib import Path

import trio
import trio.testing

from tests.samples.blocks import joined, python_blocks
from trioruntime import App, Component, State
from trioruntime.cli._endpoint import serving_in_thread
from trioruntime.http import HttpServer
from trioruntime.local import LocalAws

LOOPBACK = (None, "localhost", "127.0.0.1", "::1")

# The seconds for which a started App may drain. A whole long poll would make each page slow.
DRAIN = 0.1


def refuse_other_hosts(event, args):
    """An audit hook that keeps a sample from looking up or reaching any host but loopback."""
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.bind") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in LOOPBACK:
        raise OSError(f"a sample may reach only loopback, not {host!r}; use DATABASE_URL")


def listen_on_free_loopback_ports():
    original = HttpServer.__init__

    @functools.wraps(original)
    def init(self, *args, **options):
        original(self, *args, **{**options, "host": "127.0.0.1", "port": 0})

    HttpServer.__init__ = init


class Apps:
    """Records the Apps that a page builds, and stops each one that it serves."""

    def __init__(self):
        self.errors = []
        self.testing = False
        self._built = []
        self._members = []

    def install(self):
        original_init, original_add, original_serve = App.__init__, App.add, Component.serve

        @functools.wraps(original_init)
        def init(app, *members, **options):
            original_init(app, *members, **options)
            self._members.extend(members)
            if not self.testing:
                self._built.append(app)

        @functools.wraps(original_add)
        def add(app, member, *args, **options):
            self._members.append(member)
            return original_add(app, member, *args, **options)

        @functools.wraps(original_serve)
        async def serve(component, **options):
            # After `nursery.start(app.serve)`, the sample's own code goes on and stops the App.
            if not self.testing and "task_status" not in options:
                trio.lowlevel.spawn_system_task(stop_once_running, component)
            await original_serve(component, **options)

        App.__init__, App.add, Component.serve = init, add, serve
        handler = logging.Handler(logging.ERROR)
        handler.emit = self._record
        logging.getLogger("trioruntime").addHandler(handler)

    def serve_the_rest(self):
        for app in self._built:
            if app.state is State.NEW and not any(app is each for each in self._members):
                trio.run(app.serve)

    def _record(self, record):
        if not self.testing:
            self.errors.append(logging.Formatter().format(record))


async def stop_once_running(component):
    while component.state in (State.NEW, State.STARTING):  # noqa: ASYNC110
        await trio.sleep(0.01)
    # The first ticks and polls get their turn, so that a mistake in them is logged.
    with trio.move_on_after(1):
        await trio.testing.wait_all_tasks_blocked(0.05)
    component.request_stop(timeout=DRAIN)


def run_tests(block, names):
    """Run the functions *names* of the page with pytest, which also sees the page's fixtures."""
    import pytest

    file = Path(f"test_line_{block.line}.py")
    file.write_text(
        "import __main__\n"
        "for _name, _value in vars(__main__).items():\n"
        f"    if _name in {names!r} or not _name.startswith(('__', 'test_')):\n"
        "        globals()[_name] = _value\n"
    )
    status = pytest.main([str(file), "-q", "-o", "trio_mode=true", "-p", "no:cacheprovider"])
    if status != pytest.ExitCode.OK:
        sys.exit(f"The tests of the block at line {block.line} failed")


def run_page(page):
    blocks = python_blocks(page.read_text())
    module = types.ModuleType("__main__")
    # A spawned process imports this file to find the page's functions.
    module.__file__ = str(Path("page.py").resolve())
    Path(module.__file__).write_text(joined(blocks))
    sys.modules["__main__"] = module
    sys.path.insert(0, os.getcwd())
    apps = Apps()
    apps.install()
    for block in blocks:
        if block.file_name:
            Path(block.file_name).write_text(block.source)
        before = dict(vars(module))
        exec(compile(block.padded(), page, "exec"), vars(module))
        tests = [
            name
            for name, value in vars(module).items()
            if name.startswith("test_") and value is not before.get(name)
        ]
        if tests:
            apps.testing = True
            run_tests(block, tests)
            apps.testing = False
    apps.serve_the_rest()
    if apps.errors:
        sys.exit("An error was logged:\n" + "\n".join(apps.errors))


def main():
    sys.addaudithook(refuse_other_hosts)
    listen_on_free_loopback_ports()
    with serving_in_thread(LocalAws(auto_create=True), 0) as url:
        os.environ["AWS_ENDPOINT_URL"] = url
        run_page(Path(sys.argv[1]))


if __name__ == "__main__":
    main()
