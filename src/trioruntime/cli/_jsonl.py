"""Message bodies from a JSON Lines file."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import click
import msgspec

from ..sqs import InvalidMessage, Outgoing
from ..sqs._outgoing import Rules
from ..sqs._wire import MAX_BYTES

BOM = "\ufeff"
JSON_SPACE = " \t\r\n"
LONGEST_READ = len(BOM) + MAX_BYTES + len("\n")
TOO_LONG = f"it is over {MAX_BYTES // 2**20} MiB, the most that SQS allows in a message"

_any_queue = Rules(fifo=False)
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


class InputError(click.ClickException):
    """A file cannot be used. The message is one line, and quotes nothing from the file."""

    def __init__(self, path: str, problem: str, *, line: int | None = None) -> None:
        name = name_of(path)
        super().__init__(f"{name}, line {line}: {problem}" if line else f"{name}: {problem}")


def name_of(path: str) -> str:
    return "standard input" if path == "-" else click.format_filename(path)


def read_bodies(path: str) -> Iterator[str]:
    """Yield each line of *path* that isn't blank, holding one at a time. `-` is standard input.

    A body is the line as it was written, less a BOM and the space around it.

    Raises:
        InputError: The file is unreadable or empty, or a line is not JSON that SQS would accept.
            The lines before that one have been yielded by then.
    """
    return (body for _, body in read_numbered(path))


def read_numbered(path: str, *, in_thread: bool = False) -> Iterator[tuple[int, str]]:
    """Like `read_bodies`, but give each body after the number of its line.

    Pass *in_thread* from a thread that may be abandoned. It then keeps off `sys.stdin`, because
    Python aborts at exit if another thread is waiting on that.
    """
    empty = True
    for number, line in enumerate(_read_lines(path, in_thread), 1):
        try:
            body = _body_of(line)
        except InvalidMessage as error:
            raise InputError(path, str(error), line=number) from None
        if body:
            empty = False
            yield number, body
    if empty:
        raise InputError(path, "it holds no messages; put one JSON value on each line")


def _read_lines(path: str, in_thread: bool) -> Iterator[str]:
    opener: Callable[..., IO[str]] = partial(click.open_file, path)
    if in_thread and path == "-":
        opener = partial(open, 0, closefd=False)
    try:
        # Decoding runs ahead of the lines, so a strict decoder could not say which one is bad.
        with opener(encoding="utf-8", errors="surrogateescape") as file:
            yield from iter(partial(file.readline, LONGEST_READ), "")
    except OSError as error:
        raise InputError(path, error.strerror or "it cannot be read") from None


def _body_of(line: str) -> str:
    if len(line) == LONGEST_READ and not line.endswith("\n"):
        raise InvalidMessage(TOO_LONG)
    if body := line.removeprefix(BOM).strip(JSON_SPACE):
        _check_json(body)
        _any_queue.entry(Outgoing(body))
    return body


def _check_json(body: str) -> None:
    try:
        data = body.encode()
        if len(data) > MAX_BYTES:
            raise InvalidMessage(TOO_LONG)
        _check_syntax(data)
    except UnicodeError:
        raise InvalidMessage("it is not UTF-8; save the file in that encoding") from None
    except RecursionError:
        raise InvalidMessage("its JSON is nested too deeply") from None
    except msgspec.DecodeError as error:
        detail = str(error).removeprefix("JSON is malformed: ").lower()
        raise InvalidMessage(f"it is not JSON: {detail}; put one JSON value on each line") from None
