"""Shields for cleanup, which end by the deadline of the hook that they run in."""

import trio

from ..lowlevel import current_deadline

# The seconds that cleanup gets even if the hook's deadline has passed, as after a start that timed
# out. A server that answers needs no longer.
MIN_CLEANUP_TIME = 0.1


def cleanup_shield(timeout: float, *, at_least: float = MIN_CLEANUP_TIME) -> trio.CancelScope:
    """Return a shield that lasts *timeout* seconds, or less if the enclosing hook must end.

    The hook's deadline leaves it *at_least* seconds.
    """
    time_left = max(current_deadline() - trio.current_time(), at_least)
    return trio.CancelScope(relative_deadline=min(timeout, time_left), shield=True)


async def receive_due_cancellation() -> None:
    """Wait for the enclosing hook's cancellation, if its deadline has passed.

    Another task cancels the hook. A `cleanup_shield` that ends at the same deadline may wake its
    own task first, and the hook would then return as if it had finished in time.
    """
    if trio.current_time() >= current_deadline():
        await trio.sleep(MIN_CLEANUP_TIME)
