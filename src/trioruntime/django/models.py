"""The tables as models. They are not public.

Django empties only the tables of models between tests, and makes only those when tests run without
migrations.
"""

from typing import Any

from django.db import models
from sqlalchemy import Table

from ._schema import INBOX, LIMITS, OUTBOX, SCHEDULES, fields_of, options_of


def _model(name: str, table: Table) -> Any:
    meta = type("Meta", (), options_of(table))
    return type(name, (models.Model,), {"__module__": __name__, "Meta": meta, **fields_of(table)})


OutboxRow = _model("OutboxRow", OUTBOX)
ScheduleRow = _model("ScheduleRow", SCHEDULES)
InboxRow = _model("InboxRow", INBOX)
LimitRow = _model("LimitRow", LIMITS.limits)
LimitKeyRow = _model("LimitKeyRow", LIMITS.keys)
LimitLineRow = _model("LimitLineRow", LIMITS.lines)
LimitMessageRow = _model("LimitMessageRow", LIMITS.messages)
