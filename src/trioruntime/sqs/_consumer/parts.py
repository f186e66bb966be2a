"""The state that a consumer's stages share, which is created when the consumer opens."""

from dataclasses import dataclass

import trio

from ... import Component, ConfigError
from ...aws import AwsClient
from ...lowlevel import Notifier, Validator, call_in_trio, get_logger
from .._dead_letters import Forwarder
from .._message import Verdict
from .._queue import Address
from .acknowledge import Acknowledger
from .capacity import ConsumerCapacity, PollStatus
from .context import ConsumerContext, guard_observe
from .failures import FailurePolicy
from .intake import Intake
from .leases import Lease, LeaseTable
from .options import Options

logger = get_logger("trioruntime")

# The visibility timeout, in seconds, that is used for a queue whose own is 0.
FALLBACK_VISIBILITY = 30

# Polling is held back once this many verdicts are unsent, or twice the number of slots if that is
# more. Without a bound, the lease table would keep growing while SQS refuses deletes.
MIN_UNSENT_LIMIT = 100


@dataclass(frozen=True, kw_only=True)
class ConsumerParts:
    """What `open` creates. All of it outlasts a cancelled or restarted `work`."""

    context: ConsumerContext
    leases: LeaseTable
    capacity: ConsumerCapacity
    polls: PollStatus
    failures: FailurePolicy
    acknowledger: Acknowledger
    may_poll_changed: Notifier

    def submit_verdict(self, lease: Lease, verdict: Verdict) -> None:
        """Take a handler's verdict, from any thread, to the failure policy on Trio's thread."""
        call_in_trio(self.context.token, self.failures.accept, lease, verdict)


async def create_parts(
    consumer: Component, address: Address, options: Options, intake: Intake, aws: AwsClient
) -> ConsumerParts:
    """Find the queue and its dead-letter queue, and create the owners of the shared state."""
    queue = await address.resolve(aws)
    if options.payloads:
        await aws.prepare("s3")
    if options.visibility_timeout:
        # The queue's own timeout is not needed, so the role may lack the right to read it.
        attributes = await queue.attributes_if_allowed()
    else:
        attributes = await queue.attributes()
    context = ConsumerContext(
        name=consumer.name,
        options=options,
        aws=aws,
        queue=queue,
        visibility=_choose_visibility(consumer, options, attributes),
        observe=guard_observe(consumer),
        now=trio.lowlevel.current_clock().current_time,
        token=trio.lowlevel.current_trio_token(),
    )
    forwarder = await Forwarder.choose(consumer.name, queue, options.dead_letter, attributes)
    # The poller waits on this one notifier for conditions that several owners control.
    may_poll_changed = Notifier()
    leases = LeaseTable(
        fifo=queue.address.fifo,
        visibility=context.visibility,
        max_unsent=max(MIN_UNSENT_LIMIT, 2 * options.max_held),
        now=context.now,
        on_removed=may_poll_changed,
    )
    capacity = ConsumerCapacity(options, gates=intake.gates, on_released=may_poll_changed)
    polls = PollStatus()
    failures = FailurePolicy(context, leases, intake, can_forward=forwarder is not None)
    return ConsumerParts(
        context=context,
        leases=leases,
        capacity=capacity,
        polls=polls,
        failures=failures,
        acknowledger=Acknowledger(context, leases, polls, failures, forwarder),
        may_poll_changed=may_poll_changed,
    )


def _choose_visibility(consumer: Component, options: Options, attributes: dict[str, str]) -> int:
    visibility = options.visibility_timeout or int(attributes.get("VisibilityTimeout", 0))
    if not visibility:
        text = "%s: the queue's visibility timeout is 0, which hides nothing; using %d s"
        logger.warning(text, consumer.name, FALLBACK_VISIBILITY)
        visibility = FALLBACK_VISIBILITY
    if not options.heartbeat and options.batching.wait >= visibility:
        raise ConfigError(
            f"{Validator(consumer).subject}: a part-filled batch would always expire, because "
            f"batch_wait is not below the visibility of {visibility} s; lower it, or turn the "
            "heartbeat on"
        )
    return visibility
