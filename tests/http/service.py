"""A service for the tests that need a real process. Its first line of output is its port."""

import contextlib
import logging
import sys

import trio

from tests.http.clients import Shop
from trioruntime import App, Resource
from trioruntime.cloudwatch import CloudWatchLogs
from trioruntime.http import HttpServer


@contextlib.contextmanager
def database():
    yield
    logging.info("the database closed with %d requests running", server.statistics().active_jobs)


def announce(observation):
    if (observation.component, observation.stage) == ("app", "start"):
        print(server.port, flush=True)


drain_delay, shutdown_timeout = map(float, sys.argv[1:])
logs = CloudWatchLogs("group", "stream")
logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[logs.handler()])
server = HttpServer(Shop().app(), port=0, health=True, drain_delay=drain_delay)
app = App(logs, Resource(database), server, shutdown_timeout=shutdown_timeout, observers=[announce])
trio.run(app.serve)
