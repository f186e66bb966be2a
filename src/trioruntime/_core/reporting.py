"""The process-wide hook by which an error tracker learns of each piece of work, and of failures."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

# The `extra` of a log record that a reporter must not turn into a report of its own. Formatters
# leave out an attribute whose name begins with an underscore.
REPORTED_ATTRIBUTE = "_trioruntime_reported"
REPORTED = {REPORTED_ATTRIBUTE: True}

# In the log and in a report, this takes the place of a text that may quote a message's body.
WITHHELD = "<withheld, as it may quote the body>"
# A text is searched for no more than this much of a body's line, which keeps the search quick.
MAX_QUOTE_LENGTH = 32
# A shorter line is not searched for, because it would turn up in a text by chance.
MIN_QUOTE_LENGTH = 8


@dataclass(frozen=True, kw_only=True)
class Work:
    """A call of a handler, an HTTP request, or a call in a worker process.

    Attributes:
        name: What to group its reports under, if the runtime knows that.
        tags: Short values to search by.
        details: Further facts. Neither these nor the tags hold anything of a body.
        bodies: Returns the decoded bodies that it works on, which a report must not quote.
        may_reveal_body: Says whether the log would withhold the text of an error.
    """

    name: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, object] = field(default_factory=dict)
    bodies: Callable[[], Iterable[object]] = tuple
    may_reveal_body: Callable[[BaseException], bool] = lambda error: False


class Reporter(Protocol):
    """An error tracker. Any thread may call its methods, and none of them raises."""

    def isolating(self, work: Work) -> AbstractContextManager[None]:
        """Keep what the block tells the tracker apart from all other work."""

    def report(self, error: BaseException, work: Work, log_line: str | None = None) -> None:
        """Report that *work* has failed, unless *error* has been reported already."""

    def needs_flush(self) -> bool:
        """Say whether there is anywhere that reports go."""

    def flush(self, exit_deadline: float) -> None:
        """Block while the reports are sent, but let the process end by *exit_deadline*.

        That is a time by `time.monotonic`. The wait has a limit even if it is infinite.
        """


class Reporting:
    """Holds the process's reporter. With none, the hook costs one read of an attribute."""

    def __init__(self) -> None:
        self.reporter: Reporter | None = None

    def install(self, reporter: Reporter) -> None:
        self.reporter = reporter


reporting = Reporting()
