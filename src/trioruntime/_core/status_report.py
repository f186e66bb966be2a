"""What every component is doing, as the text that SIGUSR1 logs."""

import itertools
from collections.abc import Iterator

from .errors import describe_error
from .lifecycle import Lifecycle

# The most lines that one component may add, so that a large concurrency cannot flood the log.
MAX_WORK_LINES = 1000


def describe_tree(root: Lifecycle) -> str:
    """Return a line for each component, and an indented line for each thing that it is doing."""
    lines = []
    for lifecycle in root.downward():
        indent = "  " * (len(list(lifecycle.upward())) - 1)
        lines.append(f"{indent}{lifecycle.component.name}: {lifecycle.state}")
        lines.extend(f"{indent}  - {line}" for line in _describe_work(lifecycle))
    return "\n".join(lines)


def _describe_work(lifecycle: Lifecycle) -> Iterator[str]:
    yield from lifecycle.describe_hooks()
    try:
        work = iter(lifecycle.component.describe_work())
        yield from itertools.islice(work, MAX_WORK_LINES)
        if more := sum(1 for _ in work):
            yield f"and {more} more"
    except Exception as error:
        yield f"could not describe its work: {describe_error(error)}"
