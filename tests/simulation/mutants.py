"""Breaks a copy of the source on purpose, to show that the simulations' checks can fail."""

import argparse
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
        return "consumers" if self.file.startswith(("sqs/", "aws/", "_core/capacity")) else "trees"


MUTANTS = [
    Mutant(
        "an interrupted message is deleted",
        "sqs/_consumer/failures.py",
        "            else:\n                self._leases.decide(lease, RELEASE)",
        "            else:\n                self._leases.decide(lease, DELETE)",
    ),
    Mutant(
        "a handler that swallows its cancellation has succeeded",
        "sqs/_consumer/invoke.py",
        "undecided and worker.cancellations.was_swallowed()",
        "False",
    ),
    Mutant(
        "an error from an override of observe reaches the stages",
        "sqs/_consumer/parts.py",
        "observe=guard_observe(consumer)",
        "observe=consumer.observe",
    ),
    Mutant(
        "a message is deleted though its copy was refused",
        "sqs/_consumer/acknowledge.py",
        "verdict = self._failures.retry_verdict(lease, result)",
        "verdict = DELETE",
    ),
    Mutant(
        "the stop doesn't wait for the last deletes",
        "sqs/_consumer/leases.py",
        "lambda: not self.unsent",
        "lambda: True",
    ),
    Mutant(
        "a failed delete is not tried again",
        "sqs/_consumer/acknowledge.py",
        "result.retryable and seconds < GIVE_UP_AFTER",
        "result.retryable and seconds < GIVE_UP_AFTER and stage is Stage.RELEASE",
    ),
    Mutant(
        "messages that never began are left hidden",
        "sqs/_consumer/leases.py",
        "lease.awaits_payload:\n                self.decide(lease, RELEASE)",
        "lease.awaits_payload:\n                self.decide(lease, Verdict(action=RELEASE.action))",
    ),
    Mutant(
        "a handler that finishes during the drain isn't acknowledged",
        "sqs/_consumer/invoke.py",
        "leases.decide(batch[0], DELETE)",
        "leases.decide(batch[0], RELEASE if batch[0].stopping else DELETE)",
    ),
    Mutant(
        "a FIFO batch overtakes a message that is to come again",
        "sqs/_consumer/invoke_batch.py",
        "RELEASE if lease.group in failed_groups else DELETE",
        "DELETE",
    ),
    Mutant(
        "the heartbeat never extends a message",
        "sqs/_consumer/consumer.py",
        "if self._options.heartbeat:",
        "if False:",
    ),
    Mutant(
        "a FIFO group goes on after a failure",
        "sqs/_consumer/invoke.py",
        "succeeded=lease.verdict is DELETE",
        "succeeded=True",
    ),
    Mutant(
        "the stop waits for a fetch from S3",
        "sqs/_consumer/consumer.py",
        "loader.stop()",
        "pass",
    ),
    Mutant(
        "a FIFO batch overtakes a message whose payload it lacks",
        "sqs/_consumer/invoke_batch.py",
        "if self._fifo:\n                    failed_groups.add(lease.group)",
        "pass",
    ),
    Mutant(
        "one handler too many runs",
        "sqs/_consumer/capacity.py",
        "self.active >= self._concurrency",
        "self.active > self._concurrency",
    ),
    Mutant(
        "a shared capacity runs one handler too many",
        "_core/capacity.py",
        "if self.in_use == self.size:",
        "if self.in_use > self.size:",
    ),
    Mutant(
        "a handler keeps its slot of a shared capacity",
        "sqs/_consumer/invoke.py",
        "self._capacity.pass_on()",
        "pass",
    ),
    Mutant(
        "the stop aborts open polls",
        "sqs/_consumer/poll.py",
        "if not self._context.options.finish_polls:",
        "if True:",
    ),
    Mutant(
        "polling ends for good after an error",
        "sqs/_consumer/poll.py",
        "now + RETRY_BACKOFF.delay(self._failures_in_a_row)",
        "math.inf",
    ),
    Mutant(
        "the first failure makes a dead letter",
        "sqs/_consumer/failures.py",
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
        "an error from a log filter reaches the runtime",
        "_core/logs.py",
        "self._failures += 1",
        "raise",
    ),
    Mutant(
        "components close in the order in which they opened",
        "_core/runner.py",
        "for member in reversed(lifecycle.members):",
        "for member in lifecycle.members:",
    ),
    Mutant(
        "closing doesn't wait for the drain",
        "_core/lifecycle.py",
        "self._working):\n            await run.wait()",
        "):\n            await run.wait()",
    ),
    Mutant(
        "there is no time to drain",
        "_core/stop_schedule.py",
        "node.component.shutdown_timeout if node.component.drains else 0",
        "0",
    ),
    Mutant(
        "stuck code outlasts the grace period",
        "_core/hook_run.py",
        "trio.move_on_after(timeout), self._until_stuck:",
        "trio.move_on_after(timeout):",
    ),
    Mutant(
        "a second signal doesn't shorten the drain",
        "_core/lifecycle.py",
        "self._working.limit(now + timeout)",
        "pass",
    ),
]


def check_places():
    """Exit with an error unless each mutant's text is in its file exactly once."""
    problems = []
    for mutant in MUTANTS:
        path = PACKAGE / mutant.file
        count = path.read_text().count(mutant.right) if path.exists() else 0
        if count != 1:
            problems.append(f"The mutant {mutant.fault!r} matches {count} places in {mutant.file}")
    if problems:
        sys.exit("\n".join(problems))
    print(f"Each of the {len(MUTANTS)} mutants matches one place in the source.", flush=True)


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="only check that each mutant matches the source"
    )
    arguments = parser.parse_args()
    check_places()
    if arguments.check:
        return
    missed = 0
    for mutant in MUTANTS:
        verdict = catch(mutant)
        missed += verdict is None
        print(f"If {mutant.fault}:\n    {verdict or 'NOT CAUGHT'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
