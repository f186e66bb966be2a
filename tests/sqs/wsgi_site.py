"""A WSGI site that publishes the path of each request, and its own start."""

import os

from trioruntime.sqs import BlockingPublisher

orders = BlockingPublisher("orders")
orders.send("imported")


def application(environ, start_response):
    orders.send(environ["PATH_INFO"])
    start_response("200 OK", [])
    return [str(os.getpid()).encode()]
