"""What a consumer needs, as its options and the code of its handlers show."""

from collections.abc import Iterator

from ... import Component, Need
from ..._messaging.handler_code import handler_name, references_of
from ..._messaging.hooks import hooks_of
from ..._messaging.needs import payload_needs, sending_need
from ..._messaging.routes import Route, Router
from .._queue import Address
from .options import Options

CONSUMING_ACTIONS = (
    "sqs:GetQueueAttributes",
    "sqs:ReceiveMessage",
    "sqs:DeleteMessage",
    "sqs:ChangeMessageVisibility",
)


def consumer_needs(
    address: Address, region: str | None, routing: Route | Router, options: Options
) -> Iterator[Need | Component]:
    """Yield the needs of a consumer whose client is for *region*, if that is known."""
    region = address.region or region
    routes = list(routing._leaves())
    hooks = [hooks_of(route.handler) for route in routes]
    middleware = [references_of(each) for each in options.middleware or ()]
    handlers = [references_of(route.handler) for route in routes]
    # Only code that is given a `Message` can defer it.
    can_defer = [code for code, route in zip(handlers, routes, strict=True) if route.wants_message]
    sends_copies = (
        options.dead_letter is not None
        # A copy replaces a message that waits for a limit, if its line is full or it would expire.
        or any(limit._key is not None or not options.heartbeat for limit in options.all_limits())
        or any(each.postpones for each in hooks)
        or any("defer" in code.names for code in (*can_defer, *middleware))
    )
    actions = [*address.finding_actions, *CONSUMING_ACTIONS]
    # On a FIFO queue a copy would lose its place in its group, so none is ever sent.
    if sends_copies and not address.fifo:
        actions.append("sqs:SendMessage")
    queue = Need(
        "queue",
        address.name,
        reads=True,
        actions=actions,
        resource=address.name,
        region=region,
        account=address.account,
    )
    yield queue
    yield from payload_needs(options.payloads, writes=False)
    for route, own in zip(routes, hooks, strict=True):
        yield Need("handler", handler_name(route.handler))
        yield from own.needs(queue)
    if options.dead_letter is not None:
        target = Address.parse("DeadLetter", options.dead_letter.queue)
        yield sending_need(target, "queue", region, purpose="dead letters")
    yield from options.requires or ()
    yield from {each._database for each in options.limits or () if each._database is not None}
    for code in (*middleware, *handlers):
        yield from code.components
