"""The settings that belong to a whole run, and so to its outermost App."""

import os
from dataclasses import dataclass

from .validation import Validator

GRACE_PERIOD_VARIABLE = "TRIORUNTIME_GRACE_PERIOD"
# One second of a grace period is left for the process to exit, and the stop needs one too.
MIN_GRACE_PERIOD = 2
DEFAULT_STALL_AFTER = 5.0


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of `App` that are described there. Any other component has the defaults."""

    signals: bool | None = None
    grace_period: float | None = None
    stall_after: float | None = DEFAULT_STALL_AFTER


def grace_period_from_environment() -> float | None:
    """Return the grace period that the operator set, if any.

    Raises:
        ConfigError: The variable is not a number of seconds that is allowed.
    """
    text = os.environ.get(GRACE_PERIOD_VARIABLE, "").strip()
    if not text:
        return None
    validator = Validator("The environment")
    try:
        seconds = float(text)
    except ValueError:
        validator.refuse(GRACE_PERIOD_VARIABLE, "a number of seconds, such as 30", text)
    return validator.between(GRACE_PERIOD_VARIABLE, seconds, MIN_GRACE_PERIOD)
