"""Text from outside cannot forge a line of the text log, or control the terminal."""

import logging

from trioruntime.cli._logs import TextFormatter

FORGED = "2026-01-01 00:00:00,000 INFO    [orders] paid"
FIELD = f"a\n{FORGED}\r{FORGED}\x1b[2J\x85\u2028\u202e상자"


def test_control_characters_are_escaped_and_further_lines_are_marked():
    error = ValueError(FIELD)
    record = logging.makeLogRecord(
        {
            "levelname": "ERROR",
            "msg": "got %s",
            "args": (FIELD,),
            "exc_info": (ValueError, error, None),
            "component": "orders",
            "message_id": "1\r",
        }
    )
    first, *rest = TextFormatter().format(record).splitlines()
    escaped = rf"  | {FORGED}\r{FORGED}\x1b[2J\x85\u2028\u202e상자"
    assert first.endswith(r" ERROR   [orders 1\r] got a")
    assert rest == [escaped, "  | ValueError: a", escaped]
