"""What happened in a run with faults, in words. It holds no message body and no random ID."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

# The most lines of routine events that are kept, and the most that a failure shows.
MAX_ROUTINE = 10_000
MAX_ROUTINE_SHOWN = 24

# The most messages that one line names.
MAX_NAMED = 6


class Line(NamedTuple):
    text: str
    is_fault: bool


class Timeline:
    """Any thread may call `add`. *now* reads Trio's clock."""

    def __init__(self, seed: int, now: Callable[[], float]) -> None:
        self._seed = seed
        self._now = now
        self._began = now()
        self._replays = "on a virtual clock, so it replays exactly"
        self._lines: list[Line] = []
        self._numbers: dict[str, int] = {}

    def note_real_clock(self) -> None:
        self._replays = "on the real clock, so only the faults replay, and not their timing"

    def add(self, text: str, *, is_fault: bool = False) -> None:
        if is_fault or len(self._lines) < MAX_ROUTINE:
            self._lines.append(Line(f"{self._now() - self._began:8.2f} s  {text}", is_fault))

    def name_messages(self, ids: Iterable[str]) -> str:
        """Name messages by their numbers, which are given in the order of first mention."""
        numbers = [self._numbers.setdefault(each, len(self._numbers) + 1) for each in ids]
        named = ", ".join(map(str, numbers[:MAX_NAMED]))
        more = f" and {len(numbers) - MAX_NAMED} more" if len(numbers) > MAX_NAMED else ""
        return f"message{'s' * (len(numbers) > 1)} {named}{more}"

    def lines(self) -> list[str]:
        return [self._heading(), *(line.text for line in self._lines)]

    def summary(self) -> str:
        """Return every fault, and the routine events that are nearest to one."""
        faults = [index for index, line in enumerate(self._lines) if line.is_fault]
        by_distance = sorted(
            range(len(self._lines)),
            key=lambda index: min((abs(index - fault) for fault in faults), default=0),
        )
        shown = set(by_distance[: len(faults) + MAX_ROUTINE_SHOWN])
        texts = [self._heading()]
        for index, line in enumerate(self._lines):
            if index in shown:
                texts.append(line.text)
            elif index == 0 or index - 1 in shown:
                texts.append(f"{'':12}...")
        return "\n".join(texts)

    def _heading(self) -> str:
        return f"Seed {self._seed} ran {self._replays}."


# The timeline of the running test's last run, which the pytest plugin shows if the test fails.
latest_timeline: deque[Timeline] = deque(maxlen=1)
