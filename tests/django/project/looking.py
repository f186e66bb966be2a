import trio
from shop.models import Order


def names():
    return sorted(Order.objects.values_list("name", flat=True))


def bodies(queue):
    return [message.body for message in queue.messages()]


async def until(holds):
    with trio.fail_after(20):
        while not holds():
            await trio.sleep(0.01)
