import asyncio
import contextlib

from django.db import IntegrityError, transaction
from django.tasks import task

from shop.models import Order


@task
def place(name, suffix=""):
    return Order.objects.create(name=name + suffix).name


@task(queue_name="mail")
async def place_async(name):
    await asyncio.sleep(0)
    await Order.objects.acreate(name=name)


@task(takes_context=True)
def fail_once(context):
    Order.objects.create(name=f"try {context.attempt}")
    if context.attempt == 1:
        raise ValueError("the first try fails")


@task
def place_later(name):
    transaction.on_commit(lambda: place.enqueue(name))


@task
def swallow():
    with transaction.atomic(), contextlib.suppress(IntegrityError):
        Order.objects.create(name="twice")
        Order.objects.create(name="twice")


@task(backend="immediate")
def foreign():
    Order.objects.create(name="foreign")


def plain():
    Order.objects.create(name="plain")
