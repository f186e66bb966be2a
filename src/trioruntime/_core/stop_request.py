"""When the stop of a whole run was asked for, on a clock that every thread can read."""

import time


class StopRequest:
    """The grace period counts from the request, though Trio's thread may see that much later.

    The methods take no lock. Two threads that note a request at once write nearly the same time.

    Attributes:
        made_at: The time of the first request by `time.monotonic`, or `None` if there was none.
    """

    def __init__(self) -> None:
        self.made_at: float | None = None
        self._has_begun = False

    def note(self) -> None:
        """Record a request that is on its way to Trio's thread. Any thread may call this."""
        if self.made_at is None:
            self.made_at = time.monotonic()

    def begin(self) -> float:
        """Record that the stop begins, and return the seconds for which the request waited."""
        self._has_begun = True
        made_at = self.made_at
        self.note()
        return 0 if made_at is None else time.monotonic() - made_at

    def forget(self) -> None:
        """Drop a noted request that turned out to be none. Call this on Trio's thread."""
        if not self._has_begun:
            self.made_at = None
