"""The body of a task's message. Rows and queues hold it, so it is a stored format."""

from datetime import datetime
from typing import Annotated, Any

import msgspec


class TaskMessage(msgspec.Struct, kw_only=True):
    """One call of the task whose import path is `task`. Its times have a zone."""

    id: Annotated[str, msgspec.Meta(min_length=1)]
    task: str
    queue_name: str
    args: list[Any]
    kwargs: dict[str, Any]
    enqueued_at: Annotated[datetime, msgspec.Meta(tz=True)]
    run_after: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


decode_task_message = msgspec.json.Decoder(TaskMessage).decode
