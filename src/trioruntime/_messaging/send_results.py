"""What the caller of a send gets: the IDs that AWS gave, or an error."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence

from ..lowlevel import describe_error
from .outgoing import Outgoing, as_outgoing

# The ID or the error of each message, in order.
Results = list[str | Exception]


class PublishError(Exception):
    """Some messages of a `send_many` failed. The others were sent.

    Attributes:
        results: For each item in order, its message ID or its error.
    """

    def __init__(self, message: str, results: Sequence[str | Exception] = ()) -> None:
        super().__init__(message)
        self.results = list(results)
        # The event ID that was drawn for each item that failed, by its position.
        self._event_ids: dict[int, str] = {}

    def failed(self, items: Iterable[object]) -> list[Outgoing]:
        """Return those of *items* that failed, in order, for another `send_many`.

        *items* are what the call was given. Each result keeps the event ID of its first try, so
        an inbox knows it as a copy if that try did arrive.

        Raises:
            ValueError: *items* has another length than `results`.
        """
        messages = list(as_outgoing(items))
        if len(messages) != len(self.results):
            raise ValueError(
                f"this PublishError has {len(self.results)} results, and got {len(messages)} "
                "items; give it the same list that send_many was given"
            )
        failed = []
        for position, result in enumerate(self.results):
            if isinstance(result, Exception):
                again = dataclasses.replace(messages[position])
                again._keep_event_id(self._event_ids.get(position))
                failed.append(again)
        return failed

    def _keep_event_ids(self, event_ids: dict[int, str]) -> None:
        self._event_ids = event_ids


def ids_or_raise(publisher_name: str, results: Results, event_ids: Sequence[str]) -> list[str]:
    """Return what `send_many` does, for messages that had these *results* and *event_ids*."""
    failures = {
        position: result for position, result in enumerate(results) if isinstance(result, Exception)
    }
    if not failures:
        return [str(message_id) for message_id in results]
    position, cause = next(iter(failures.items()))
    counts = f"{len(failures)} of {len(results)} messages were not sent"
    text = f"{publisher_name}: {counts}; item {position} gave {describe_error(cause)}"
    error = PublishError(text, results)
    error._keep_event_ids({position: event_ids[position] for position in failures})
    raise error from cause


def id_or_raise(result: str | Exception) -> str:
    if isinstance(result, str):
        return result
    # The messages of a failed call share one error object. Raising it in several tasks would mix
    # their tracebacks, so each task raises a copy.
    raise copy.copy(result)
