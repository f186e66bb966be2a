"""Message bodies from a JSON Lines file."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NoReturn

import click

from .._messaging.outgoing import SendLimits
from .._messaging.wire import MAX_BYTES
from ..sqs import InvalidMessage, Outgoing

BOM = "\ufeff"

# The characters that JSON allows around a value.
JSON_WHITESPACE = " \t\r\n"

# The most characters that are read as one line. A longer line cannot be a valid message, so it is
# refused without reading the rest of it into memory.
MAX_LINE_LENGTH = len(BOM) + MAX_BYTES + len("\n")

TOO_LONG = f"it is over {MAX_BYTES // 2**20} MiB, the most that SQS allows in a message"

ONE_VALUE_A_LINE = (
    "put one JSON value on each line: `jq -c .` does that to pretty-printed JSON, and "
    "`jq -c '.[]'` to the items of an array"
)

# The limits that SQS puts on a body, whatever the queue.
_sqs_limits = SendLimits(fifo=False)


class InputError(click.ClickException):
    """A file cannot be used. The message is one line, and quotes nothing from the file."""

    def __init__(self, path: str, problem: str, *, line: int | None = None) -> None:
        name = name_of(path)
        super().__init__(f"{name}, line {line}: {problem}" if line else f"{name}: {problem}")


def name_of(path: str) -> str:
    """Return what to call *path* in the output."""
    return "standard input" if path == "-" else click.format_filename(path)


def read_bodies(path: str) -> Iterator[str]:
    """Yield each line of *path* that isn't blank, holding one at a time. `-` is standard input.

    A body is the line as it was written, without a BOM and the space around it.

    Raises:
        InputError: The file is unreadable or empty, or a line is not JSON that SQS would accept.
            The lines before that one have been yielded by then.
    """
    return (body for _, body in read_numbered(path))


def read_numbered(path: str, *, in_thread: bool = False) -> Iterator[tuple[int, str]]:
    """Like `read_bodies`, but give each body after the number of its line.

    Pass *in_thread* from a thread that may be abandoned. Standard input is then read through
    its file descriptor, because Python aborts at exit if a thread is still reading `sys.stdin`.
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
        # The file is decoded in blocks, so a strict decoder's error would not say which line is
        # bad. Invalid bytes become surrogates instead, and `_check_json` refuses their line.
        with opener(encoding="utf-8", errors="surrogateescape") as file:
            while line := file.readline(MAX_LINE_LENGTH):
                yield line
    except OSError as error:
        raise InputError(path, error.strerror or "it cannot be read") from None


def _body_of(line: str) -> str:
    """Return the body on *line*, or "" for a blank line. A bad one raises `InvalidMessage`."""
    if len(line) == MAX_LINE_LENGTH and not line.endswith("\n"):
        raise _too_long(line)
    body = line.removeprefix(BOM).strip(JSON_WHITESPACE)
    if body:
        _check_json(body)
        # Building the entry raises if SQS would refuse the body. The entry itself is not needed.
        _sqs_limits.entry(Outgoing(body))
    return body


def _too_long(line: str) -> InvalidMessage:
    # An export is often one long array, whose items were meant to be the messages.
    is_array = line.lstrip(BOM + JSON_WHITESPACE).startswith("[")
    return InvalidMessage(f"{TOO_LONG}; {ONE_VALUE_A_LINE}" if is_array else TOO_LONG)


def _check_json(body: str) -> None:
    try:
        if len(body.encode()) > MAX_BYTES:
            raise _too_long(body)
        # Only the syntax matters. Integers stay text, because `int` refuses very long ones.
        json.loads(body, parse_int=str, parse_constant=_refuse_constant)
    except UnicodeError:
        raise InvalidMessage("it is not UTF-8; save the file in that encoding") from None
    except RecursionError:
        raise InvalidMessage("its JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        if error.pos == len(body):
            detail = "the value does not end on this line"
        else:
            detail = f"{error.msg.lower().removesuffix(' at')} at character {error.colno}"
        raise InvalidMessage(f"it is not JSON: {detail}; {ONE_VALUE_A_LINE}") from None


def _refuse_constant(name: str) -> NoReturn:
    raise InvalidMessage("it is not JSON, which has no NaN or Infinity; write null or a string")
