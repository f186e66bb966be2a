"""Breaks a copy of the source on purpose, to show that the simulations' checks can fail."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "trioruntime"
SCHEDULES = 3000


class Mutant(NamedTuple):
    fault: str
    file: str
    right: str
    wrong: str

    @property
    def simulation(self):
        return "consumers" if self.file.startswith(("sqs/", "aws/")) else "trees"


MUTANTS = [
    Mutant(
        "an interrupted message is deleted",
        "sqs/_failures.py",
        "            else:\n                leases.decide(lease, RELEASE)",
        "            else:\n                leases.decide(lease, DELETE)",
    ),
    Mutant(
        "a message is deleted though its copy was refused",
        "sqs/_ack.py",
        "outcome_of(result), pipeline.failures.retry(lease, result)",
        "outcome_of(result), DELETE",
    ),
    Mutant(
        "the stop doesn't wait for the last deletes",
        "sqs/_leases.py",
        "lambda: not self.unsent",
        "lambda: True",
    ),
    Mutant(
        "a failed delete is not tried again",
        "sqs/_ack.py",
        "result.retryable and seconds < GIVE_UP_AFTER",
        "result.retryable and seconds < GIVE_UP_AFTER and stage is Stage.RELEASE",
    ),
    Mutant(
        "messages that never began are left hidden",
        "sqs/_leases.py",
        "Phase.WAITING:\n                self.decide(lease, RELEASE)",
        "Phase.WAITING:\n                self.decide(lease, Verdict(action=RELEASE.action))",
    ),
    Mutant(
        "a handler that finishes during the drain isn't acknowledged",
        "sqs/_invoke.py",
        "leases.decide(turn[0], DELETE)",
        "leases.decide(turn[0], RELEASE if turn[0].stopping else DELETE)",
    ),
    Mutant(
        "a FIFO batch overtakes a message that is to come again",
        "sqs/_batch_invoke.py",
        "RELEASE if lease.group in broken else DELETE",
        "DELETE",
    ),
    Mutant(
        "the heartbeat never extends a message",
        "sqs/_consumer.py",
        "if self._options.heartbeat:",
        "if False:",
    ),
    Mutant(
        "a FIFO group goes on after a failure",
        "sqs/_invoke.py",
        "succeeded=lease.verdict is DELETE",
        "succeeded=True",
    ),
    Mutant(
        "one handler too many runs",
        "sqs/_invoke.py",
        "pipeline.active < pipeline.options.concurrency",
        "pipeline.active <= pipeline.options.concurrency",
    ),
    Mutant(
        "the stop aborts open polls",
        "sqs/_poll.py",
        "if not self._pipeline.options.finish_polls:",
        "if True:",
    ),
    Mutant(
        "polling ends for good after an error",
        "sqs/_poll.py",
        "now + AFTER_ERROR.delay(self._failures)",
        "math.inf",
    ),
    Mutant(
        "the first failure makes a dead letter",
        "sqs/_failures.py",
        ">= dead_letter.max_receives",
        ">= 1",
    ),
    Mutant(
        "an injected client is closed",
        "aws/_component.py",
        "nullcontext(self._borrowed_client)",
        "self._borrowed_client",
    ),
    Mutant(
        "components close in the order in which they opened",
        "_core/conductor.py",
        "for member in reversed(lifecycle.members):",
        "for member in lifecycle.members:",
    ),
    Mutant(
        "closing doesn't wait for the drain",
        "_core/host.py",
        "for step in (self._opening, self._checking, self._working):",
        "for step in (self._opening, self._checking):",
    ),
    Mutant("there is no time to drain", "_core/host.py", "limit(now + drain)", "limit(now)"),
    Mutant(
        "a second signal doesn't shorten the drain",
        "_core/host.py",
        "self._working.limit(now + timeout)",
        "pass",
    ),
]


def catch(mutant):
    """Return how the simulation failed on a copy with *mutant*, or `None` if it passed."""
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(PACKAGE, Path(folder, PACKAGE.name)) / mutant.file
        path.write_text(path.read_text().replace(mutant.right, mutant.wrong))
        options = [f"--only={mutant.simulation}", f"--schedules={SCHEDULES}"]
        run = subprocess.run(
            [sys.executable, "-m", "tests.simulation", *options],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": folder},
            capture_output=True,
            text=True,
            check=False,
        )
    verdict = run.stderr.partition("\n")[0]
    return (
        verdict if verdict.startswith(mutant.simulation) and "AssertionError" in verdict else None
    )


def main():
    missed = 0
    for mutant in MUTANTS:
        verdict = catch(mutant)
        missed += verdict is None
        print(f"If {mutant.fault}:\n    {verdict or 'NOT CAUGHT'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
