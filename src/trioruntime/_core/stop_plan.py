"""All the arithmetic of a stop: when each hook is cancelled, and when it is given up as stuck.

The stop of the whole tree divides a grace period in this way, counted from the request:

    | drain                        | unwind | settle | close and flush | margin |

Everything after the drain is reserved first, and the drain gets the rest. The plan only fixes the
latest end of each phase, so the time that a phase leaves unused goes to the later ones.
A member that stops alone is outside the plan, and takes its own timeouts.
"""

import math

from .errors import ConfigError
from .hook_run import Limit
from .tree import DEFAULT_TIMEOUTS, TreeNode

# The grace period if none is given, which is also the default of Kubernetes and ECS.
DEFAULT_GRACE_PERIOD = 30.0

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


class StopPlan:
    """The limits of the hooks of one tree. It does no I/O, and is told the time.

    If *grace_period* is `None`, it is 30 seconds, or as much more as the given timeouts need.

    Raises:
        ConfigError: The timeouts that the user gave do not fit into *grace_period*.
    """

    def __init__(self, root: TreeNode, grace_period: float | None) -> None:
        # The time of the request to stop the whole tree. It is infinite until there is one.
        self._requested_at = math.inf
        self._total = (grace_period or DEFAULT_GRACE_PERIOD) - MARGIN - SLACK
        nodes = _in_order_of_closing(root)
        reserve = min(MAX_RESERVE, self._total * MAX_RESERVE_SHARE)
        if grace_period is not None:
            reserve = _fit_reserve(root, grace_period, reserve)
        default_flushes = sum(_flush(node, given=False) for node in nodes)
        scale = reserve / (UNWIND + SETTLE + CLOSE + LATE_UNWIND + default_flushes)

        self._unwind = self._default_close_timeout = UNWIND * scale
        self._late_unwind = LATE_UNWIND * scale / (len(nodes) + 1)
        self._settle = max(_longest(root, "close_timeout"), SETTLE * scale) + self._late_unwind
        self._own: dict[TreeNode, float] = {}
        self._later: dict[TreeNode, float] = {}
        # Only Apps close after this one, and they hold nothing of their own.
        self._last_to_close = next(node for node in root.downward() if not node.members)
        self._closing = self._share_out_closing(nodes, scale)
        least_drain = 0.0
        if grace_period is None:
            # No limit is known, so the plan grows and no given timeout is cut short. That includes
            # the `close_timeout` for which cancelled work may run on.
            self._unwind = max(self._unwind, _longest(root, "close_timeout"))
            least_drain = max(_least_drain(node) for node in nodes)
        reserved = self._unwind + self._settle + self._closing
        self._drain = max(least_drain, self._total - reserved)
        self._total = max(self._total, least_drain + reserved)
        self._longest_drain = min(self._drain, root.given.get("shutdown_timeout", math.inf))

    @property
    def grace_period(self) -> float:
        return self._total + SLACK + MARGIN

    def defaults(self) -> dict[str, float]:
        """Return the timeouts of the components that were given none.

        Components bound their cleanup after a cancellation by `close_timeout`, so that has to be
        within the time for which the plan waits for cancelled work.
        """
        return {"shutdown_timeout": self._drain, "close_timeout": self._default_close_timeout}

    def phases(self) -> dict[str, float]:
        """Return the most seconds that the drain takes, and the least that each later phase has."""
        return {
            "drain": self._longest_drain,
            "unwind": self._unwind,
            "settle": self._settle,
            "close": self._closing,
        }

    def describe(self) -> str:
        """Return the plan as one line."""
        return (
            f"stops within {round(self.grace_period - MARGIN, 1):g} s of a request, for a grace "
            f"period of {round(self.grace_period, 1):g} s: up to {self._longest_drain:.1f} s to "
            f"drain, then at least {self._unwind:.1f} s for cancelled work to end, "
            f"{self._settle:.1f} s to settle and {self._closing:.1f} s to close"
        )

    def begin(self, requested_at: float) -> None:
        """Note that the stop of the whole tree was asked for. Only the first request counts."""
        if not self._has_begun:
            self._requested_at = requested_at

    def exit_deadline(self, requested_at: float | None) -> float:
        """Return when everything must have ended, on the clock of *requested_at*."""
        return math.inf if requested_at is None else requested_at + self.grace_period - MARGIN

    def drain(self, node: TreeNode, now: float) -> Limit:
        """Return the limit of the work of *node*, whose stop begins *now*."""
        deadline = now + (node.component.shutdown_timeout if node.component.drains else 0)
        return Limit(min(deadline, self.drain_end().deadline), self.drain_end().stuck_at)

    def drain_end(self) -> Limit:
        """Return the limit of all that runs before settling, in any component."""
        deadline = self._requested_at + self._drain
        return Limit(deadline, deadline + self._unwind)

    def settle(self, node: TreeNode, now: float) -> Limit:
        """Return the limit of the settling of *node*, which begins *now*."""
        deadline = now + self._close_timeout(node)
        if not self._has_begun:
            return Limit(deadline)
        # If Trio's thread was blocked, less than the planned time is left, and both phases shrink.
        left = self._left(now)
        shrink = min(1, left / (self._settle + self._closing))
        stuck_at = now + left - self._closing * shrink
        return Limit(min(deadline, stuck_at - self._late_unwind * shrink), stuck_at)

    def shared_close_deadline(self, node: TreeNode, now: float, outer: float) -> float:
        """Return when the members of *node* must have closed, if they begin to *now*."""
        # Only a timeout that was given to an App bounds its members together. The default does not.
        if node.members and "close_timeout" in node.given:
            return min(outer, now + node.component.close_timeout)
        return outer

    def close(self, node: TreeNode, now: float, shared_deadline: float) -> Limit:
        """Return the limit of the closing of *node*, whose turn comes *now*."""
        deadline = max(shared_deadline, now + MIN_CLOSE_TIME) + node.component.flush_timeout
        if not self._has_begun:
            return Limit(deadline)
        planned = self._time_to_close(node, self._left(now))
        return Limit(min(deadline, now + planned.deadline), now + planned.stuck_at)

    def own_close_deadline(self, node: TreeNode, now: float) -> float:
        """Return the deadline that its own timeouts give *node*, which begins to close *now*."""
        return now + node.component.flush_timeout + self._close_timeout(node)

    def late_close_deadline(self, node: TreeNode, now: float) -> float:
        """Return the deadline of *node* if it opened only after the stop had passed it by."""
        return now + node.component.flush_timeout + self.unwind_timeout(node)

    def unwind_timeout(self, node: TreeNode) -> float:
        """Return how long a cancelled hook of *node* may run on, if its `Limit` allows that.

        The plan's figure is only the least that is reserved. A hook that is cancelled early, as
        a `Job` is, has at least the 5 seconds of a member that stops alone.
        """
        if node.is_given("close_timeout"):
            return node.component.close_timeout
        return max(node.component.close_timeout, DEFAULT_TIMEOUTS["close_timeout"])

    @property
    def _has_begun(self) -> bool:
        return self._requested_at < math.inf

    def _left(self, now: float) -> float:
        return max(0, self._requested_at + self._total - now)

    def _close_timeout(self, node: TreeNode) -> float:
        """Return the most that *node* may take to settle or close, whatever time is left."""
        if self._has_begun and not node.is_given("close_timeout"):
            return math.inf
        return self.unwind_timeout(node)

    def _share_out_closing(self, nodes: list[TreeNode], scale: float) -> float:
        """Reserve time for each of *nodes* to close, and return the time for the whole phase."""
        given_closes = {node: _given_close(node) for node in nodes}
        # Each component is sure of a small share of the default time for closing. At least half
        # of that time is left in common, because most components close at once.
        share = min(MIN_CLOSE_TIME, CLOSE * scale / 2 / len(nodes))
        common = max(0, CLOSE * scale - share * len(nodes) - sum(given_closes.values()))
        later = 0.0
        for node in reversed(nodes):
            flush = _flush(node, given=True) + _flush(node, given=False) * scale
            self._own[node] = share + given_closes[node] + flush + self._late_unwind
            self._later[node] = later
            later += self._own[node]
        return later + common

    def _time_to_close(self, node: TreeNode, left: float) -> Limit:
        """Return the limit of the closing of *node* as seconds from now, with *left* to go."""
        own = self._own[node]
        later = self._later[node]
        if left < own + later:
            # This happens only after Trio's thread was blocked. Everything shrinks alike.
            shrink = left / (own + later)
            return Limit((own - self._late_unwind) * shrink, own * shrink)
        # One component that hangs must not leave those after it only their smallest shares.
        spare = left - own - later
        may_use_all = node.is_given("close_timeout") or node is self._last_to_close
        kept = 0 if may_use_all else min(spare / 2, CLOSE)
        return Limit(left - later - kept - self._late_unwind, left - later - kept / 2)


def _fit_reserve(root: TreeNode, grace_period: float, reserve: float) -> float:
    """Return how much of *reserve* the given timeouts leave to the phases after the drain."""
    nodes = _in_order_of_closing(root)
    given_drain = _longest(root, "shutdown_timeout")
    given = {
        "draining (shutdown_timeout)": given_drain,
        "settling (close_timeout)": _longest(root, "close_timeout"),
        "closing (close_timeout)": sum(_given_close(node) for node in nodes),
        "last flushes": sum(_flush(node, given=True) for node in nodes),
    }
    least = min(MIN_RESERVE, reserve)
    left = grace_period - MARGIN - SLACK - sum(given.values())
    if left < least:
        raise _does_not_fit(root, grace_period, given, least)
    # A drain that was given no timeout keeps at least half of what the given timeouts leave.
    return min(reserve, left if given_drain else left / 2)


def _longest(root: TreeNode, option: str) -> float:
    """Return the largest value that was given for *option* anywhere in the tree, or else 0."""
    return float(max(node.given.get(option, 0) for node in root.downward()))


def _least_drain(node: TreeNode) -> float:
    """Return the drain that *node* keeps, however long the other given timeouts are."""
    if node.is_given("shutdown_timeout"):
        return node.component.shutdown_timeout
    # An App has no work of its own.
    return 0 if node.members else DEFAULT_TIMEOUTS["shutdown_timeout"]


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
    """Return the flush timeout of *node* if it is of the kind asked for, and else 0."""
    return node.component.flush_timeout if ("flush_timeout" in node.given) == given else 0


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
