"""The errors and the summary that say how a component's start and stop went."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from .errors import (
    ComponentError,
    ComponentFailed,
    ShutdownError,
    ShutdownStuck,
    StartError,
    describe_error,
    flatten_group,
)
from .hook_run import HookRun
from .observations import Outcome
from .states import StopReason

ErrorT = TypeVar("ErrorT", bound=ComponentError)


def component_error(
    kind: type[ErrorT], name: str, problem: str, cause: BaseException | None = None
) -> ErrorT:
    """Return the error that says that the component *name* had *problem*."""
    error = kind(f"{name} {problem}", component=name)
    if cause is not None:
        error._add_causes(flatten_group(cause))
    return error


def stuck_errors(name: str, runs: Iterable[HookRun]) -> Iterator[ComponentError]:
    """Yield an error for each of *runs* that ignored its cancellation."""
    for run in runs:
        if run.stuck:
            problem = f"ignored its cancellation while {run.doing}, at {run.waiting_at}"
            yield component_error(ShutdownStuck, name, problem)


def crash_error(name: str, closing: HookRun, *, has_run: bool) -> ComponentError:
    """Return the error for a task that raised in the background of `open`."""
    cause = closing.error or RuntimeError("its `open` was cancelled from within")
    kind = ComponentFailed if has_run else StartError
    return component_error(kind, name, f"crashed in the background: {describe_error(cause)}", cause)


def overrun_errors(name: str, closing: HookRun) -> Iterator[ComponentError]:
    """Yield an error if closing had to be cancelled. A stuck close has an error of its own."""
    if closing.scope.cancelled_caught and not closing.stuck:
        problem = f"did not close in time; it was waiting at {closing.waiting_at}"
        yield component_error(ShutdownError, name, problem)


def raised_errors(name: str, runs: Iterable[HookRun]) -> Iterator[ComponentError]:
    """Yield a `ShutdownError` for each of *runs* that raised."""
    for run in runs:
        if run.error is None:
            continue
        first, *others = flatten_group(run.error)
        if isinstance(first, ShutdownError) and not others:
            # The component has worded the error itself, so it is not wrapped in another.
            first._attribute_to(name)
            yield first
        else:
            problem = f"failed to stop cleanly while {run.doing}: {describe_error(run.error)}"
            yield component_error(ShutdownError, name, problem, run.error)


def summarize_stop(
    reason: StopReason | None,
    errors: Sequence[ComponentError],
    settling: HookRun,
    closing: HookRun,
    *,
    drain_overran: bool,
) -> tuple[Outcome, str]:
    """Return the outcome of a stop, and the remark that ends its log line."""
    if reason is StopReason.CANCELLED:
        return Outcome.CANCELLED, " (cancelled)"
    if errors:
        return Outcome.FAILURE, ", with errors"
    if drain_overran:
        return Outcome.TIMEOUT, "; its drain ran out of time, and the rest was cancelled"
    if settling.cut_short:
        return Outcome.TIMEOUT, "; it ran out of time to settle, and the rest was cancelled"
    if closing.waiting_at:
        # A close that was cancelled is an error. This one went on behind a shield, and ended late.
        return Outcome.TIMEOUT, "; it took longer to close than it was allowed"
    return Outcome.SUCCESS, ""
