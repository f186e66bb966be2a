"""The state that a consumer's stages share, which is created when the consumer opens."""

from dataclasses import dataclass

import trio

from ... import Component, ConfigError
from ..._messaging.hooks import HandlerHooks
from ..._messaging.limits import Store
from ..._messaging.message import DELETE
from ..._messaging.outgoing import SendLimits
from ...aws import AwsClient
from ...lowlevel import Notifier, Validator, call_in_trio, get_logger
from .._dead_letters import Forwarder, plan_dead_letters
from .._queue import Address, Queue
from .capacity import PollStatus
from .context import ConsumerContext, guard_observe
from .failures import FailurePolicy
from .gates import Concurrency, Gates, Pause
from .heartbeat import Heartbeat
from .lease import HandlerLink
from .leases import LeaseTable
from .limiter import Limiter
from .options import Options
from .requirements import Requirements
from .tries import Tries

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
    polls: PollStatus
    gates: Gates
    pause: Pause
    concurrency: Concurrency
    requirements: Requirements
    tries: Tries
    failures: FailurePolicy
    heartbeat: Heartbeat | None
    limiter: Limiter | None
    forwarder: Forwarder | None
    may_poll_changed: Notifier

    def handler_link(self, stopping: trio.Event) -> HandlerLink:
        token = self.context.token
        return HandlerLink(
            stopping=stopping,
            delete_now=lambda lease: call_in_trio(token, self.leases.decide, lease, DELETE),
            choose_delay=lambda lease: call_in_trio(token, self.failures.choose_delay, lease),
        )


async def create_parts(
    consumer: Component,
    address: Address,
    options: Options,
    hooks: HandlerHooks,
    gates: Gates,
    pause: Pause,
    aws: AwsClient,
) -> ConsumerParts:
    """Find the queue and its dead-letter queue, and create the owners of the shared state."""
    queue = await address.resolve(aws)
    fifo = queue.address.fifo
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
        visibility=_choose_visibility(consumer, options, hooks, attributes),
        max_bytes=SendLimits.of(fifo, attributes).max_bytes,
        observe=guard_observe(consumer),
        now=trio.lowlevel.current_clock().current_time,
        token=trio.lowlevel.current_trio_token(),
    )
    plan = await plan_dead_letters(consumer.name, queue, options.dead_letter, attributes)
    # The poller waits on this one notifier for conditions that several owners control.
    may_poll_changed = Notifier()
    leases = LeaseTable(
        fifo=fifo,
        visibility=context.visibility,
        max_unsent=max(MIN_UNSENT_LIMIT, 2 * options.max_held),
        now=context.now,
        on_removed=may_poll_changed,
    )
    tries = Tries(plan, context)
    concurrency = Concurrency(options.concurrency)
    requirements = Requirements(consumer.name, options)
    failures = FailurePolicy(context, leases, tries, can_reject=plan.forwarder is not None)
    limiter = None
    if limits := options.all_limits():
        store = await _open_store(options, queue, attributes)
        limiter = Limiter(limits, store, context, leases, tries, failures)
        gates.add(limiter)
    gates.add(requirements)
    gates.add(concurrency)
    pause.attach(context.token)
    return ConsumerParts(
        context=context,
        leases=leases,
        polls=PollStatus(),
        gates=gates,
        pause=pause,
        concurrency=concurrency,
        requirements=requirements,
        tries=tries,
        failures=failures,
        heartbeat=Heartbeat(context, leases) if options.heartbeat else None,
        limiter=limiter,
        forwarder=plan.forwarder,
        may_poll_changed=may_poll_changed,
    )


async def _open_store(options: Options, queue: Queue, attributes: dict[str, str]) -> Store | None:
    shared = [each for each in options.limits or () if each._database is not None]
    if not shared:
        return None
    # A queue has several URLs, so its parked messages are stored under an ARN. Its partition is
    # always written as "aws", since the region implies the real one.
    address = queue.full_address(attributes)
    region = address.region or await queue.aws._region_for("sqs")
    arn = f"arn:aws:sqs:{region}:{address.account or 0}:{address.name}"
    return await shared[0]._open_store(shared, arn)


def _choose_visibility(
    consumer: Component, options: Options, hooks: HandlerHooks, attributes: dict[str, str]
) -> int:
    visibility = options.visibility_timeout or int(attributes.get("VisibilityTimeout", 0))
    if options.heartbeat and not options.visibility_timeout:
        visibility = min(visibility, hooks.max_visibility)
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
