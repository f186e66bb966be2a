"""Tracebacks for the log, where a handler's error may quote the body of its message."""

import traceback
from collections.abc import Iterator

SHORTEST_TELLING = 8  # Anything shorter turns up in tracebacks by chance.
TELLING = 32


def quotes(body: str, error: BaseException) -> bool:
    """Say whether the text of *error*, or of one behind it, holds the start of a line of *body*."""
    lines = [line.strip()[:TELLING] for line in body.split("\n", TELLING)]
    forms = {form for line in lines for form in (line, repr(line)[1:-1], _as_bytes(line))}
    text = "".join(
        line for each in _family(error, set()) for line in traceback.format_exception_only(each)
    )
    return any(form in text for form in forms if len(form) >= SHORTEST_TELLING)


def traceback_without_texts(error: BaseException) -> str:
    stacks = (traceback.format_tb(each.__traceback__) for each in _family(error, set()))
    frames = "".join(line for stack in stacks for line in stack)
    last_line = f"{type(error).__name__}: <withheld, as it may quote the body>"
    return f"Traceback (most recent call last):\n{frames}{last_line}"


def _as_bytes(text: str) -> str:
    return repr(text.encode(errors="replace"))[2:-1]


def _family(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        context = None if error.__suppress_context__ else error.__context__
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for earlier in (error.__cause__ or context, *members):
            yield from _family(earlier, seen)
        yield error
