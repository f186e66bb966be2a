"""Tracebacks for the log, where a handler's error may quote the body of its message."""

import traceback

SHORTEST_TELLING = 8  # Anything shorter turns up in tracebacks by chance.
TELLING = 32


def traceback_without(body: str, error: BaseException) -> str | None:
    """Return the traceback with no error's text in it, if those texts quote *body*."""
    lines = [line.strip()[:TELLING] for line in body.splitlines()[:TELLING]]
    forms = {form for line in lines for form in (line, repr(line)[1:-1], _as_bytes(line))}
    summaries = _summaries(traceback.TracebackException.from_exception(error))
    text = "".join(line for each in summaries for line in each.format_exception_only())
    if not any(form in text for form in forms if len(form) >= SHORTEST_TELLING):
        return None
    frames = "".join(line for each in summaries for line in each.stack.format())
    kind = type(error).__name__
    return f"Traceback (most recent call last):\n{frames}{kind}: <withheld, as it quotes the body>"


def _as_bytes(text: str) -> str:
    return repr(text.encode(errors="replace"))[2:-1]


def _summaries(summary: traceback.TracebackException) -> list[traceback.TracebackException]:
    earlier = [summary.__cause__ or summary.__context__, *(summary.exceptions or ())]
    return [*(each for other in earlier if other for each in _summaries(other)), summary]
