"""The consumer whose handler takes many messages at once."""

from typing import Any

from ._batch_invoke import BatchInvoker
from ._consumer import Consumer
from ._handlers import Handler


class BatchConsumer(Consumer):
    """Calls *handler* with a `list[Message[T]]`, or a `list[T]`. It takes `Consumer`'s options.

    Each message can be given its own verdict. Returning acknowledges the rest, and raising fails
    the rest. *concurrency* counts batches, and *middleware* gets the list.

    Args:
        batch_size: The most messages in a batch. It may be over SQS's 10.
        batch_wait: The seconds that a message may wait for its batch to fill.
    """

    _invoker_type = BatchInvoker

    def __init__(
        self,
        queue: str,
        handler: Handler,
        *,
        batch_size: int = 10,
        batch_wait: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(queue, handler, **options)
        self._options.batch_size = self._settings.whole("batch_size", batch_size, 1)
        self._options.batch_wait = self._settings.between("batch_wait", batch_wait, 0)
