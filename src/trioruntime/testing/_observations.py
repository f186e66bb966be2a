"""An observer that keeps what it sees."""

from .. import Observation


class Observations(list[Observation]):
    """An observer, and the list of what it has observed."""

    def __call__(self, observation: Observation) -> None:
        self.append(observation)

    def total(self, stage: str, outcome: str = "success", *, component: str | None = None) -> int:
        """Add up the counts of one *stage* and *outcome*."""
        return sum(
            observation.count
            for observation in self
            if observation.stage == stage
            and observation.outcome == outcome
            and component in (None, observation.component)
        )
