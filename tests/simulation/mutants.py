"""Breaks a copy of the source on purpose, to show that the simulations' checks can fail."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.simulation.limit_mutants import LIMIT_MUTANTS

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "trioruntime"
SCHEDULES = 2000


class Mutant(NamedTuple):
    fault: str
    file: str
    right: str
    wrong: str
    is_about_blame: bool = False
    is_about_limits: bool = False

    @property
    def simulation(self):
        if self.is_about_blame:
            return "blame"
        if self.is_about_limits:
            return "limits"
        of_consumers = self.file.startswith(
            ("sqs/", "_messaging/", "aws/", "_core/capacity", "_core/errors")
        )
        return "consumers" if of_consumers else "trees"


MUTANTS = [
    Mutant(
        "a FIFO group's deletes overtake each other",
        "sqs/_consumer/delete_order.py",
        "if lease.group in self._open else",
        "if False else",
    ),
    Mutant(
        "an interrupted message is deleted",
        "sqs/_consumer/verdicts.py",
        "return GIVE_BACK if policy.on_interrupt == OnInterrupt.RELEASE",
        "return DELETE if policy.on_interrupt == OnInterrupt.RELEASE",
    ),
    Mutant(
        "a handler that swallows its cancellation has succeeded",
        "sqs/_consumer/endings.py",
        "is_cancelled(task) and was_cut_short()",
        "False",
    ),
    Mutant(
        "a handler that returns for the stop has succeeded",
        "sqs/_consumer/lease.py",
        "self.saw_stopping = True",
        "return True",
    ),
    Mutant(
        "a handler's result is not looked at",
        "sqs/_consumer/call.py",
        "raise_if_unfinished(result)",
        "pass",
    ),
    Mutant(
        "a failure that middleware absorbs is forgotten",
        "sqs/_consumer/middleware.py",
        "self.failures[lease] = error",
        "pass",
    ),
    Mutant(
        "a cancellation that middleware absorbs is forgotten",
        "sqs/_consumer/middleware.py",
        "self.failures.setdefault(lease, cancelled)",
        "pass",
    ),
    Mutant(
        "a failure counts although the middleware's next try succeeded",
        "sqs/_consumer/middleware.py",
        "self.failures.pop(lease, None)",
        "pass",
    ),
    Mutant(
        "an ack stands although the handler raised",
        "sqs/_consumer/verdicts.py",
        "        if ending.returned:\n",
        "        if True:\n",
    ),
    Mutant(
        "an ack stands although middleware absorbed the failure that followed",
        "sqs/_consumer/middleware.py",
        "if lease.given is DELETE:",
        "if False:",
    ),
    Mutant(
        "an ack acts at once",
        "sqs/_consumer/lease.py",
        "if now and self.given is DELETE:",
        "if self.given is DELETE:",
    ),
    Mutant(
        "an ack with now=True waits for the handler's end",
        "sqs/_consumer/lease.py",
        "if now and self.given is DELETE:",
        "if False:",
    ),
    Mutant(
        "SystemExit ends the consumer",
        "_core/errors.py",
        "(trio.Cancelled, KeyboardInterrupt,",
        "(trio.Cancelled, SystemExit, KeyboardInterrupt,",
    ),
    Mutant(
        "a message is deleted though its deferred copy was refused",
        "sqs/_consumer/copies.py",
        "Verdict(action=Action.RETRY, delay=lease.retry_delay)",
        "DELETE",
    ),
    Mutant(
        "a retry on the last try makes no dead letter",
        "sqs/_consumer/verdicts.py",
        "return _after_own_try(given, policy)",
        "return given",
        is_about_blame=True,
    ),
    Mutant(
        "a stop uses up a receive",
        "sqs/_consumer/tries.py",
        "return Requeue(delay=min(delay, MAX_DELAY), tries=tries) if needs_copy else retry",
        "return retry",
        is_about_blame=True,
    ),
    Mutant(
        "a copy forgets its tries",
        "sqs/_consumer/tries.py",
        "tries=tries) if needs_copy",
        "tries=0) if needs_copy",
        is_about_blame=True,
    ),
    Mutant(
        "a FIFO message is not retried in place",
        "sqs/_consumer/tries.py",
        "self._fifo and context.options.heartbeat and plan.may_forward",
        "False",
        is_about_blame=True,
    ),
    Mutant(
        "a FIFO follower is charged with its group's receives",
        "sqs/_consumer/tries.py",
        "        if is_follower:\n",
        "        if False:\n",
        is_about_blame=True,
    ),
    Mutant(
        "a FIFO message that is running out of receives goes back at the stop",
        "sqs/_consumer/tries.py",
        "return is_at_risk and not self._can_requeue(lease)",
        "return False",
        is_about_blame=True,
    ),
    Mutant(
        "a FIFO queue with few receives is read in batches",
        "sqs/_consumer/poll.py",
        "1 if self._tries.reads_singly else self._max_messages",
        "self._max_messages",
        is_about_blame=True,
    ),
    Mutant(
        "a death can use up a message's last receive",
        "sqs/_consumer/tries.py",
        "return Requeue(delay=0, tries=lease.attempt - 1)",
        "return None",
        is_about_blame=True,
    ),
    Mutant(
        "a message is convicted for receives from before it had a limit",
        "sqs/_consumer/tries.py",
        "if lease.strikes is not None and lease.received.copy_mark is None:",
        "if False:",
        is_about_blame=True,
    ),
    Mutant(
        "another try gets the body that the last one changed",
        "sqs/_consumer/lease.py",
        "self.content = self.content.source or Deferred(self.content.route)",
        "pass",
        is_about_blame=True,
    ),
    Mutant(
        "a failed batch is never split",
        "sqs/_consumer/verdicts.py",
        "cause is Cause.FAILURE and ending.is_shared and",
        "False and",
        is_about_blame=True,
    ),
    Mutant(
        "an outage counts as a failure",
        "sqs/_consumer/verdicts.py",
        "case Cause.OUTAGE:\n            return RERUN_AFTER_OUTAGE",
        "case Cause.OUTAGE:\n            return _after_own_try(AS_CONFIGURED, policy)",
        is_about_blame=True,
    ),
    Mutant(
        "a failure is not put down to a required component",
        "sqs/_consumer/invoke.py",
        "is_unknown = bool(self._context.options.requires)",
        "pass",
        is_about_blame=True,
    ),
    Mutant(
        "the consumer does not wait for a database that was unavailable",
        "sqs/_consumer/requirements.py",
        "self._in_outage.append(unavailable)",
        "pass",
        is_about_blame=True,
    ),
    Mutant(
        "a message that kills the process is never convicted",
        "sqs/_consumer/lease.py",
        "self.strikes is not None and self.strikes >= MAX_STRIKES",
        "False",
        is_about_blame=True,
    ),
    Mutant(
        "suspects run together",
        "sqs/_consumer/backlog.py",
        "if lease.strikes is not None and not lease.is_convicted:",
        "if False:",
        is_about_blame=True,
    ),
    Mutant(
        "suspects wait in the process that another may kill",
        "sqs/_consumer/quarantine.py",
        "            if member.tries.can_copy(lease):\n",
        "            if False:\n",
        is_about_blame=True,
    ),
    Mutant(
        "FIFO suspects always take their turns in the same order",
        "sqs/_consumer/quarantine.py",
        "reverse=is_reversed",
        "reverse=False",
        is_about_blame=True,
    ),
    Mutant(
        "a FIFO batch goes on past a message that is to come again",
        "sqs/_consumer/fifo_batch.py",
        "return before is not None\n",
        "return False\n",
        is_about_blame=True,
    ),
    Mutant(
        "an error from an override of observe reaches the stages",
        "sqs/_consumer/parts.py",
        "observe=guard_observe(consumer)",
        "observe=consumer.observe",
    ),
    Mutant(
        "a message is deleted though its copy was refused",
        "sqs/_consumer/copies.py",
        "self._failures.retry_verdict(lease, result)",
        "DELETE",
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
        "elif result.retryable and (",
        "elif stage is Stage.RELEASE and result.retryable and (",
    ),
    Mutant(
        "messages that never began are left hidden",
        "sqs/_consumer/backlog.py",
        "self.leave(first, GIVE_BACK)",
        "self.leave(first, Excused())",
    ),
    Mutant(
        "a handler that finishes during the drain isn't acknowledged",
        "sqs/_consumer/endings.py",
        "self._stopping.is_set() and any(lease.saw_stopping for lease in batch)",
        "self._stopping.is_set()",
    ),
    Mutant(
        "a FIFO batch overtakes a message that is to come again",
        "sqs/_consumer/backlog.py",
        "self._apply(follower, verdict if is_split else RERUN, len(verdicts))",
        "self._apply(follower, verdicts.get(follower, RERUN), len(verdicts))",
    ),
    Mutant(
        "the heartbeat never extends a message",
        "sqs/_consumer/consumer.py",
        "if parts.heartbeat is not None:",
        "if False:",
    ),
    Mutant(
        "a FIFO group goes on after a failure",
        "sqs/_consumer/backlog.py",
        "        else:\n            self.leave(first, verdict)\n",
        "        else:\n            self._failures.decide(group.popleft(), verdict)\n"
        "            self._advance(name)\n",
    ),
    Mutant(
        "the stop waits for a fetch from S3",
        "sqs/_consumer/invoke.py",
        "self._caller.cancel_waits(every=False)",
        "pass",
    ),
    Mutant(
        "a FIFO batch overtakes a message that cannot run",
        "sqs/_consumer/backlog.py",
        "ended.add(lease.group)",
        "pass",
    ),
    Mutant(
        "one handler too many runs",
        "sqs/_consumer/gates.py",
        "self.active >= self.limit",
        "self.active > self.limit",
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
        "self._sharing.pass_on()",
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
        "sqs/_consumer/tries.py",
        "if lease.attempt >= self.limit:",
        "if self.limit < math.inf:",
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
        "self._report_failure()",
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
        "_core/stop_plan.py",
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
    *(Mutant(*each, is_about_limits=True) for each in LIMIT_MUTANTS),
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
    verdicts = (line for line in run.stderr.splitlines() if line.startswith(mutant.simulation))
    return next((line for line in verdicts if "AssertionError" in line), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="only check that each mutant matches the source"
    )
    parser.add_argument("--only", default="", help="only the mutants whose fault has this text")
    arguments = parser.parse_args()
    check_places()
    if arguments.check:
        return
    missed = 0
    for mutant in (each for each in MUTANTS if arguments.only in each.fault):
        verdict = catch(mutant)
        missed += verdict is None
        print(f"If {mutant.fault}:\n    {verdict or 'NOT CAUGHT'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
