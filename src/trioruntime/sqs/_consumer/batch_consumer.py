"""The consumer whose handler takes many messages at once."""

from dataclasses import replace
from typing import Unpack

from ..._messaging.routes import Handler
from .consumer import Consumer
from .options import Batching, ConsumerOptions


class BatchConsumer(Consumer):
    """Calls *handler* with a `list[Message[T]]`, or a `list[T]`. It takes the `ConsumerOptions`.

    Each message can be given its own verdict. Returning acknowledges the rest, and raising fails
    the rest and voids each `ack()`. A batch that fails on its last try is split, so that only the
    bad message is dead-lettered. *concurrency* counts batches, and *middleware* gets the list.

    Args:
        batch_size: The most messages in a batch. It may be over SQS's 10.
        batch_wait: The seconds that a message may wait for its batch to fill.
    """

    _takes_list = True

    def __init__(
        self,
        queue: str,
        handler: Handler,
        *,
        batch_size: int = 10,
        batch_wait: float = 1.0,
        **options: Unpack[ConsumerOptions],
    ) -> None:
        super().__init__(queue, handler, **options)
        batching = Batching(
            size=self._validator.whole("batch_size", batch_size, 1),
            wait=self._validator.between("batch_wait", batch_wait, 0),
            takes_list=True,
            starts_at_stop=True,
        )
        self._options = replace(self._options, batching=batching)
