"""Dramatiq with the broker of dramatiq-sqs's README and default middleware. `dramatiq` runs it.

By default the broker hides each message for 12 hours, so a killed worker's messages would not
return during the run. Here it uses the queue's visibility timeout, as the other contenders do.
"""

import os
import time

import dramatiq
from dramatiq_sqs import SQSBroker

from ..chaos_job import HANDLER_TIME, QUEUE, recorded, say_ready


class SayReady(dramatiq.Middleware):
    def after_worker_boot(self, broker: dramatiq.Broker, worker: dramatiq.Worker) -> None:
        say_ready()


broker = SQSBroker(endpoint_url=os.environ["AWS_ENDPOINT_URL"], visibility_timeout=None)
broker.add_middleware(SayReady())
dramatiq.set_broker(broker)


@dramatiq.actor(queue_name=QUEUE)
def handle(number: int) -> None:
    with recorded(number):
        time.sleep(HANDLER_TIME)
