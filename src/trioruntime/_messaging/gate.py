"""A gate decides whether a consumer may poll, and whether a handler may begin.

To add one, subclass `Gate` and pass it to `gated_by`, or inside the consumer to `Gates.add`. A gate
does no I/O. One that must wait for something does so in a task of its own, and then calls `wake`.
"""

from collections.abc import Callable

from .message import Delivery


class Gate:
    """One condition for taking on work. This base class lets handlers begin while it allows polls.

    Attributes:
        allows_polls: Whether the consumer may ask for messages. Call `wake` after a change.
        must_be_asked: Whether it may refuse a handler, or must count it. A gate that clears this
            costs nothing. Call `wake` after a change.
        is_pause: Whether the consumer's statistics show it as paused while this allows no polls.
    """

    allows_polls = True
    must_be_asked = True
    is_pause = False
    _on_wake: Callable[[], None] | None = None

    def try_enter(self, delivery: Delivery) -> bool:
        """Say whether a handler may begin with *delivery*, which is the first of its batch."""
        return self.allows_polls

    def leave(self) -> None:
        """Undo a `try_enter` that succeeded, as its handler has ended or another gate refused."""

    def watch(self, on_wake: Callable[[], None]) -> None:
        self._on_wake = on_wake

    def wake(self) -> None:
        """Have the consumer ask this gate again. Call it on Trio's thread."""
        if self._on_wake is not None:
            self._on_wake()
