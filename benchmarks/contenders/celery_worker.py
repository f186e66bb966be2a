"""Celery's own worker, with the options on the command line."""

import sys
from typing import Any

from celery import signals

from .. import meter
from .celery_app import app


@signals.worker_ready.connect
def say_ready(sender: Any, **_: object) -> None:
    meter.ready(children=" ".join(map(str, sender.pool.info.get("processes", []))))


if __name__ == "__main__":
    # The harness reads standard output.
    app.conf.worker_redirect_stdouts = False
    app.worker_main(["--quiet", "worker", *sys.argv[1:]])
