import trio


async def succeed(message):
    pass


async def fail(message):
    raise RuntimeError("out of stock")


class Handler:
    """Records each call. The body "a:2" takes two seconds, and one in *failing* fails once."""

    def __init__(self, failing=()):
        self.failing = list(failing)
        self.started, self.finished, self.cancelled, self.times = [], [], [], []
        self.running = self.most_running = 0
        self._changed = trio.Event()

    async def __call__(self, body: str):
        self.started.append(body)
        self.times.append(trio.current_time())
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        self._changed.set()
        try:
            await trio.sleep(float(body.partition(":")[2] or 0))
        except trio.Cancelled:
            self.cancelled.append(body)
            raise
        finally:
            self.running -= 1
        if body in self.failing:
            self.failing.remove(body)
            raise RuntimeError("out of stock")
        self.finished.append(body)

    async def has_started(self, count):
        with trio.fail_after(100_000):
            while len(self.started) < count:
                self._changed = trio.Event()
                await self._changed.wait()


def fill(queue, *bodies, **options):
    return [queue.send(body, **options) for body in bodies]


def calls(local_aws, operation):
    return [call for call in local_aws.calls if call.operation == operation]


def entries(local_aws, operation):
    return [entry for call in calls(local_aws, operation) for entry in call.params["Entries"]]


def visibilities(local_aws):
    changes = entries(local_aws, "ChangeMessageVisibilityBatch")
    return [entry["VisibilityTimeout"] for entry in changes]


def counts(queue):
    """Return how many messages are visible, hidden and acknowledged."""
    statistics = queue.statistics()
    return statistics.visible, statistics.hidden, statistics.acked
