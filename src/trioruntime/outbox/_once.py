"""Calls a user's handler in the same transaction that records its event."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Executable

from .._core.unawaited import raise_if_unfinished
from .._messaging.message import DELETE
from .._messaging.signature import HandlerSignature
from ..db._interface import AbstractDatabase, HandlerCall
from ..lowlevel import Validator
from ..sqs import Message


class Declined(Exception):
    """Rolls back the transaction of a handler whose message is not going to be deleted."""


class TransactionalHandler:
    """A handler, and the kind of transaction that its signature asks for.

    Attributes:
        message_type: The `Message[T]` that a consumer must decode for it.
    """

    def __init__(
        self, db: AbstractDatabase, handler: Callable[..., Any], validator: Validator
    ) -> None:
        self._db = db
        self._handler = handler
        form, kind = db._handler_form, type(db).__name__
        signature = HandlerSignature.of(handler, validator, count=len(form.parameters))
        if signature.is_async != form.is_async:
            start = "an `async def" if form.is_async else "a plain `def"
            allowed = f"{start} ({', '.join(form.parameters)})` on a {kind}"
            validator.refuse("handler", allowed, handler)

        self._wants_message = signature.wants_message
        self.message_type: Any = Message[signature.body_type]  # type: ignore[name-defined]
        self._wants_session = False
        if form.session_type is not None:
            second = signature.annotations[1]
            self._wants_session = second is form.session_type
            if not self._wants_session and getattr(second, "__name__", "").endswith("Session"):
                validator.refuse(f"a session on a {kind}", f"a {form.session_name}", second)

    async def call(self, message: Message[Any], records: Sequence[Executable]) -> bool:
        """Run all *records*, and then the handler. Return `False` instead if one gives no row."""
        handler = partial(self._handler, message if self._wants_message else message.body)
        check_result = partial(_raise_unless_done, message=message)
        call = HandlerCall(records, handler, check_result, self._wants_session)
        try:
            return await self._db._run_handler(call)
        except Declined:
            return True


def _raise_unless_done(result: object, message: Message[Any]) -> None:
    """Roll back for a handler that has returned *result*, unless its event is now handled.

    The database itself checks for a missing `await`, just before it commits.
    """
    raise_if_unfinished(result)
    verdict = message.verdict
    # A record that was committed now would make the message's next delivery a duplicate.
    if verdict is not DELETE and (verdict is not None or message._delivery.saw_stopping):
        raise Declined
