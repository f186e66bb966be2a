"""An observer that keeps what it sees."""

from .._core.observations import Observation


class Observations(list[Observation]):
    """An observer, and the list of what it has observed."""

    def __call__(self, observation: Observation) -> None:
        self.append(observation)

    def total(self, stage: str, outcome: str = "success", *, component: str | None = None) -> int:
        """Add up the counts of one *stage* and *outcome*."""
        wanted = (each for each in self if (each.stage, each.outcome) == (stage, outcome))
        return sum(each.count for each in wanted if component in (None, each.component))
