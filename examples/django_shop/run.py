"""Migrate, and then run gunicorn and the worker on a local AWS, until Ctrl-C or SIGTERM."""

import os
import signal
import sys
from pathlib import Path

import trio

PORT = int(os.environ.get("PORT", 8000))
LOCAL_AWS_PORT = int(os.environ.get("LOCAL_AWS_PORT", 4566))

WEB = f"-m gunicorn wsgi --bind 127.0.0.1:{PORT} --workers 2 --preload --no-control-socket"
WORKER = f"manage.py trioruntime shop.worker:create_app --local --port {LOCAL_AWS_PORT}"


async def python(arguments: str) -> int:
    """Run Python, and return its exit status. If this is cancelled, wait for a graceful stop."""

    async def terminate(process: trio.Process) -> None:
        process.terminate()

    ended = await trio.run_process(
        [sys.executable, *arguments.split()],
        cwd=Path(__file__).parent,
        check=False,
        deliver_cancel=terminate,
        # Ctrl-C must reach only this process, as a second signal cuts the worker's stop short.
        start_new_session=True,
    )
    return ended.returncode


async def main() -> int:
    if status := await python("manage.py migrate"):
        return status

    async def serve(arguments: str) -> None:
        nonlocal status
        status = await python(arguments)
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve, WEB)
            nursery.start_soon(serve, WORKER)
            await anext(signals)
            nursery.cancel_scope.cancel()
    return status


if __name__ == "__main__":
    sys.exit(trio.run(main))
