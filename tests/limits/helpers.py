from collections import Counter, defaultdict

import trio
from click.testing import CliRunner

from trioruntime import App
from trioruntime.cli import main
from trioruntime.limits import Concurrency
from trioruntime.sqs import Consumer

PARKED = "SELECT count(*) FROM trioruntime_limit_messages"


def first_letter(message):
    return message.body[0]


class Jobs:
    """A handler. The body "a1:2" has the key "a", and takes two seconds. "a1!" waits for `go`."""

    def __init__(self):
        self.started, self.finished, self.cancelled, self.times = [], [], [], []
        self.running, self.most = Counter(), Counter()
        self.go = trio.Event()
        self.by_key = defaultdict(list)

    async def __call__(self, body: str):
        self.started.append(body)
        self.by_key[body[0]].append(body)
        self.times.append(trio.current_time())
        self.running.update([body[0], "all"])
        self.most |= self.running
        try:
            await (
                self.go.wait() if "!" in body else trio.sleep(float(body.partition(":")[2] or 0))
            )
        except trio.Cancelled:
            self.cancelled.append(body)
            raise
        finally:
            self.running.subtract([body[0], "all"])
        self.finished.append(body)


def most_in(seconds, times):
    """Return the most of *times* that lie in any closed window of that length."""
    return max(sum(start <= each <= start + seconds for each in times) for start in times)


async def until(holds, timeout=30):
    with trio.fail_after(timeout):
        while not holds():
            await trio.sleep(0.01 if timeout <= 30 else 1)


def per_letter(db, limit=1):
    return Concurrency(limit, key=first_letter, db=db, name="letter", create=True)


def replica(target, handler, limits=lambda db: [per_letter(db)], *, queue="orders", **options):
    """Return an App with a database of its own, and its consumer."""
    db = target.database(options.pop("pool_size", 5))
    kind = options.pop("kind", Consumer)
    options.setdefault("shutdown_timeout", 2)
    consumer = kind(queue, handler, limits=limits(db), wait_time=1, finish_polls=False, **options)
    return App(db, consumer), consumer


def command(url, *arguments):
    return CliRunner().invoke(
        main, ["limits", *arguments, "--database", url], catch_exceptions=False
    )


async def operate(target, *arguments):
    result = await trio.to_thread.run_sync(command, target.url, *arguments)
    assert result.exit_code == 0, result.output
    return result.stdout
