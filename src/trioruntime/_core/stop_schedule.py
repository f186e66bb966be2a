"""All the arithmetic of a stop: when each hook is cancelled, and when it is given up as stuck.

Without a grace period, each phase takes the component's own timeout. With one, the stop of the
whole tree has this plan, counted from the request:

    | drain                        | unwind | settle | close and flush | margin |

Everything after the drain is reserved first, and the drain gets the rest. The plan only fixes the
latest end of each phase, so the time that a phase leaves unused goes to the later ones.
"""

import math

from .errors import ConfigError
from .hook_run import Limit
from .tree import DEFAULT_TIMEOUTS, TreeNode

# The seconds between the end of the stop and the platform's SIGKILL.
MARGIN = 1.0
# The plan ends this much sooner still, so that a stop which uses all of it is over in real time.
SLACK = 0.25

# The seconds that a member still gets for closing once a hung sibling has used up the App's
# close_timeout.
MIN_CLOSE_TIME = 0.25

# What the phases after the drain get by default, before they are scaled to fit. Cancelled work has
# UNWIND seconds to end before it is stuck. Cancelled settles and closes share LATE_UNWIND.
UNWIND = 3.0
SETTLE = 5.0
CLOSE = 5.0
LATE_UNWIND = 1.0

# The defaults together take no more than this many seconds, and this share of the grace period.
MAX_RESERVE = 13.75
MAX_RESERVE_SHARE = 1 / 3
# Timeouts that the user gave must leave the defaults this many seconds.
MIN_RESERVE = 0.75


class StopSchedule:
    """The limits of the hooks of one tree. It does no I/O, and is told the time.

    Raises:
        ConfigError: The timeouts that the user gave do not fit into *grace_period*.
    """

    def __init__(self, root: TreeNode, grace_period: float | None) -> None:
        self.grace_period = grace_period
        self._plan = None if grace_period is None else _Plan(root, grace_period)
        # When the stop of the whole tree must have ended. It is finite only once that stop has
        # begun under a grace period. Until then, a member that stops alone takes its timeouts.
        self.end = math.inf

    def defaults(self) -> dict[str, float]:
        """Return the timeouts of the components that were given none, where the plan sets them.

        Components bound their cleanup after a cancellation by `close_timeout`, so that has to be
        the time for which the plan waits for cancelled work.
        """
        if self._plan is None:
            return {}
        return {"shutdown_timeout": self._plan.drain, "close_timeout": self._plan.unwind}

    def describe(self) -> str:
        """Return the plan as one line, or an empty string if there is none."""
        return "" if self._plan is None else self._plan.describe()

    def begin(self, requested_at: float) -> None:
        """Note that the stop of the whole tree was asked for. Only the first request counts."""
        if self._plan is not None and self.end == math.inf:
            self.end = requested_at + self._plan.total

    def exit_deadline(self, requested_at: float | None) -> float:
        """Return when everything must have ended, on the clock of *requested_at*."""
        if self.grace_period is None or requested_at is None:
            return math.inf
        return requested_at + self.grace_period - MARGIN

    def drain(self, node: TreeNode, now: float) -> Limit:
        """Return the limit of the work of *node*, whose stop begins *now*."""
        deadline = now + (node.component.shutdown_timeout if node.component.drains else 0)
        return Limit(min(deadline, self.drain_end().deadline), self.drain_end().stuck_at)

    def drain_end(self) -> Limit:
        """Return the limit of all that runs before settling, in any component."""
        if self._plan is None:
            return Limit(math.inf)
        deadline = self.end - self._plan.total + self._plan.drain
        return Limit(deadline, deadline + self._plan.unwind)

    def settle(self, node: TreeNode, now: float) -> Limit:
        """Return the limit of the settling of *node*, which begins *now*."""
        deadline = now + self._close_timeout(node)
        if self._plan is None or self.end == math.inf:
            return Limit(deadline)
        # If Trio's thread was blocked, less than the planned time is left, and both phases shrink.
        left = max(0, self.end - now)
        shrink = min(1, left / (self._plan.settle + self._plan.closing))
        stuck_at = now + left - self._plan.closing * shrink
        return Limit(min(deadline, stuck_at - self._plan.late_unwind * shrink), stuck_at)

    def shared_close_deadline(self, node: TreeNode, now: float, outer: float) -> float:
        """Return when the members of *node* must have closed, if they begin to *now*."""
        # Only a timeout that was given to an App bounds its members together. The default does not.
        if node.members and "close_timeout" in node.given:
            return min(outer, now + node.component.close_timeout)
        return outer

    def close(self, node: TreeNode, now: float, shared_deadline: float) -> Limit:
        """Return the limit of the closing of *node*, whose turn comes *now*."""
        deadline = max(shared_deadline, now + MIN_CLOSE_TIME) + node.component.flush_timeout
        if self._plan is None or self.end == math.inf:
            return Limit(deadline)
        planned = self._plan.close(node, left=max(0, self.end - now))
        return Limit(min(deadline, now + planned.deadline), now + planned.stuck_at)

    def own_close_deadline(self, node: TreeNode, now: float) -> float:
        """Return the deadline that its own timeouts give *node*, which begins to close *now*."""
        return now + node.component.flush_timeout + self._close_timeout(node)

    def unwind_timeout(self, node: TreeNode) -> float:
        """Return how long a cancelled hook of *node* may run on, if its `Limit` allows that.

        The plan's figure is only the least that is reserved. A hook that is cancelled early, as
        a `Job` is, has no less time than it would have without a grace period.
        """
        if self._plan is None or node.is_given("close_timeout"):
            return node.component.close_timeout
        return max(node.component.close_timeout, DEFAULT_TIMEOUTS["close_timeout"])

    def _close_timeout(self, node: TreeNode) -> float:
        """Return the most that *node* may take to settle or close, whatever time is left."""
        if self.end < math.inf and not node.is_given("close_timeout"):
            return math.inf
        return self.unwind_timeout(node)


class _Plan:
    """How a grace period is shared out. Every figure is in seconds."""

    def __init__(self, root: TreeNode, grace_period: float) -> None:
        self._grace_period = grace_period
        self.total = grace_period - MARGIN - SLACK
        nodes = list(_in_order_of_closing(root))

        given_drain = max(node.given.get("shutdown_timeout", 0) for node in nodes)
        given_settle = max(node.given.get("close_timeout", 0) for node in nodes)
        given_closes = {node: _given_close(node) for node in nodes}
        given_flushes = {node: _flush(node, given=True) for node in nodes}
        given = {
            "draining (shutdown_timeout)": given_drain,
            "settling (close_timeout)": given_settle,
            "closing (close_timeout)": sum(given_closes.values()),
            "last flushes": sum(given_flushes.values()),
        }
        default_flushes = {node: _flush(node, given=False) for node in nodes}
        wanted = UNWIND + SETTLE + CLOSE + LATE_UNWIND + sum(default_flushes.values())
        reserve = min(MAX_RESERVE, self.total * MAX_RESERVE_SHARE)
        least = min(MIN_RESERVE, reserve)
        left = self.total - sum(given.values())
        if left < least:
            raise _does_not_fit(root, grace_period, given, least)
        # A drain that was given no timeout keeps at least half of what the given timeouts leave.
        scale = min(reserve, left if given_drain else left / 2) / wanted

        self.unwind = UNWIND * scale
        self.late_unwind = LATE_UNWIND * scale / (len(nodes) + 1)
        self.settle = max(given_settle, SETTLE * scale) + self.late_unwind
        # Each component is sure of a small share of the default time for closing. At least half
        # of that time is left in common, because most components close at once.
        share = min(MIN_CLOSE_TIME, CLOSE * scale / 2 / len(nodes))
        common = max(0, CLOSE * scale - share * len(nodes) - sum(given_closes.values()))
        self._own: dict[TreeNode, float] = {}
        self._later: dict[TreeNode, float] = {}
        later = 0.0
        for node in reversed(nodes):
            flush = given_flushes[node] + default_flushes[node] * scale
            self._own[node] = share + given_closes[node] + flush + self.late_unwind
            self._later[node] = later
            later += self._own[node]
        self.closing = later + common
        self.drain = self.total - self.unwind - self.settle - self.closing
        self._longest_drain = min(self.drain, root.given.get("shutdown_timeout", math.inf))

    def close(self, node: TreeNode, left: float) -> Limit:
        """Return the limit of the closing of *node* as seconds from now, with *left* to go."""
        own = self._own[node]
        later = self._later[node]
        if left < own + later:
            # This happens only after Trio's thread was blocked. Everything shrinks alike.
            shrink = left / (own + later)
            return Limit((own - self.late_unwind) * shrink, own * shrink)
        # One component that hangs must not leave those after it only their smallest shares.
        spare = left - own - later
        kept = 0 if node.is_given("close_timeout") else min(spare / 2, CLOSE)
        return Limit(left - later - kept - self.late_unwind, left - later - kept / 2)

    def describe(self) -> str:
        return (
            f"stops within {self.total + SLACK:g} s of a request, for a grace period of "
            f"{self._grace_period:g} s: up to {self._longest_drain:.1f} s to drain, then at least "
            f"{self.unwind:.1f} s for cancelled work to end, {self.settle:.1f} s to settle and "
            f"{self.closing:.1f} s to close"
        )


def _in_order_of_closing(node: TreeNode) -> list[TreeNode]:
    members = [each for member in reversed(node.members) for each in _in_order_of_closing(member)]
    return [*members, node]


def _given_close(node: TreeNode) -> float:
    """Return the given `close_timeout` that has to be reserved for the turn of *node*.

    An App's timeout is shared by all that is in it, so only the outermost one counts. It is
    reserved for the first of them to close, and what that one leaves goes to the next.
    """
    givers = [each for each in node.upward() if "close_timeout" in each.given]
    if givers and _in_order_of_closing(givers[-1])[0] is node:
        return float(givers[-1].given["close_timeout"])
    return 0


def _flush(node: TreeNode, *, given: bool) -> float:
    """Return the flush timeout of *node* if it is of the kind asked for, and else 0.

    One that is set on the class is a default. One that is set on the instance was given.
    """
    is_given = "flush_timeout" in vars(node.component)
    return node.component.flush_timeout if is_given == given else 0


def _does_not_fit(
    root: TreeNode, grace_period: float, given: dict[str, float], least: float
) -> ConfigError:
    terms = {**given, "the rest of the stop": least, "the process to exit": MARGIN + SLACK}
    parts = " + ".join(f"{seconds:g} s for {what}" for what, seconds in terms.items() if seconds)
    return ConfigError(
        f"{root.component.name}: the timeouts do not fit into grace_period={grace_period:g}: "
        f"{parts} = {sum(terms.values()):g} s. Raise the grace period, or lower or leave out a "
        "timeout; one that is left out shrinks to fit"
    )
