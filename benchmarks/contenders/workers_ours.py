"""The App of `benchmarks.workers`: a consumer whose handler computes."""

import os
from functools import partial

from trioruntime import App
from trioruntime.sqs import Consumer

from ..workload import QUEUE
from .processes_ours import compute


def create_app() -> App:
    handler = partial(compute, int(os.environ["BENCHMARK_STEPS"]))
    # The short polls only make the stop quick.
    return App(Consumer(QUEUE, handler, wait_time=1))
