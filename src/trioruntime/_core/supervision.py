"""How long to wait before another try, and when to give up."""

import math
import random
from dataclasses import KW_ONLY, dataclass

from .validation import Validator


@dataclass(frozen=True)
class Backoff:
    """Delays that start at *first* seconds and grow by *factor* up to *limit*.

    Each is shortened by a random share of up to *jitter*, so that replicas fall out of step.
    """

    first: float
    _: KW_ONLY
    factor: float = 2
    limit: float = 900
    jitter: float = 0.2

    def __post_init__(self) -> None:
        validator = Validator("Backoff")
        validator.between("first", self.first, 0)
        validator.between("factor", self.factor, 1, 1000, unit="")
        validator.between("limit", self.limit, self.first)
        validator.between("jitter", self.jitter, 0, 1, unit="")

    def delay(self, attempt: int, chance: float | None = None) -> float:
        """Return the wait after failure number *attempt*, counted from 1.

        *chance*, from 0 to 1, stands in for the random draw.
        """
        if chance is None:
            chance = random.random()
        try:
            delay = min(self.limit, self.first * math.pow(self.factor, attempt - 1))
        except OverflowError:  # The power overflows a float after a very long outage.
            delay = self.limit if self.first else 0
        return delay * (1 - self.jitter * chance)


@dataclass(frozen=True, kw_only=True)
class Supervision:
    """What happens when a component's `work` raises.

    Attributes:
        restarts: How many failures in a row are followed by a restart.
        reset_after: A run that lasts this many seconds starts the count again.
        backoff: The wait before each restart.
        critical: Whether a final failure stops the App, or only leaves this component down.
    """

    restarts: int = 5
    reset_after: float = 60
    backoff: Backoff = Backoff(1, limit=30)
    critical: bool = True

    def __post_init__(self) -> None:
        validator = Validator("Supervision")
        validator.whole("restarts", self.restarts, 0)
        validator.positive("reset_after", self.reset_after)
        validator.instance("backoff", self.backoff, Backoff)
        validator.instance("critical", self.critical, bool)
