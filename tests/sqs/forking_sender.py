"""Forks again and again while other threads send, from the first send on. Each child sends too."""

import itertools
import os
import threading

from trioruntime.sqs import BlockingPublisher

orders, noise = BlockingPublisher("orders"), BlockingPublisher("noise")
assert threading.active_count() == 1


def send_for_ever():
    for number in itertools.count():
        noise.send(number)


for _ in range(2):
    threading.Thread(target=send_for_ever, daemon=True).start()
for number in range(4):
    if not (child := os.fork()):
        orders.send(f"child {number}")
        noise.send("child")
        raise SystemExit
    assert os.waitpid(child, 0)[1] == 0
    orders.send(f"parent {number}")
