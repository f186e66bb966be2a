"""A `LocalAws` on a port, for as long as a command runs."""

import errno
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING

import trio

from ._exit import SetupError

if TYPE_CHECKING:
    from ..local import LocalAws


def environment(url: str) -> dict[str, str]:
    """Return the variables that point an AWS client at *url*."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "local",
        "AWS_SECRET_ACCESS_KEY": "local",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
    }


def point_boto3_at(variables: dict[str, str]) -> None:
    """Set *variables* in the environment, and remove any that would conflict with them."""
    # A variable for one service's endpoint takes precedence over AWS_ENDPOINT_URL. A real session
    # token must not be sent to the local server.
    for name in list(os.environ):
        if name.startswith("AWS_ENDPOINT_URL_") or name == "AWS_SESSION_TOKEN":
            del os.environ[name]
    os.environ.update(variables, AWS_IGNORE_CONFIGURED_ENDPOINT_URLS="false")


@contextmanager
def serving_in_thread(aws: "LocalAws", port: int, host: str = "127.0.0.1") -> Iterator[str]:
    """Serve *aws* from another thread, and yield its URL.

    The thread runs its own event loop, so it also answers a blocking client such as boto3, and
    answers while the user's module is being imported. The caller must not touch the queues of
    *aws* until the block ends, because they are not thread-safe.
    """
    listening = Future[tuple[str, trio.lowlevel.TrioToken]]()
    finished = trio.Event()

    async def serve() -> None:
        try:
            async with aws.serving(port, host=host) as url:
                listening.set_result((url, trio.lowlevel.current_trio_token()))
                await finished.wait()
        except Exception as error:
            # An error from before the server was listening is raised in the caller's thread.
            if listening.done():
                raise
            listening.set_exception(error)

    thread = threading.Thread(target=trio.run, args=[serve], name="local AWS", daemon=True)
    thread.start()
    try:
        url, token = listening.result()
    except (socket.gaierror, UnicodeError):
        raise SetupError("--host must be a name or an address of this machine") from None
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            raise SetupError("--host must be an address of this machine") from None
        reason = os.strerror(error.errno) if error.errno else error
        raise SetupError(f"cannot listen on port {port}: {reason}; choose another --port") from None
    try:
        yield url
    finally:
        token.run_sync_soon(finished.set)
        thread.join()
