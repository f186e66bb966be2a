"""Four bugs and their fixes, each in several spellings, for `run_with_faults` to tell apart.

A case fills the queues, and returns the App's factory and a check of the outcome.
`python -m tests.testing.bugs --help` runs the cases on many seeds.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import logging
import threading
import time

import trio
from trio.testing import MockClock

from trioruntime import App
from trioruntime.bridge import AsyncioBridge
from trioruntime.local import LocalAws
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message, Publisher
from trioruntime.testing import run_with_faults

BUGS, FIXES = {}, {}


def consuming(handler, kind="trio", queue="orders", **options):
    def create_app():
        if kind == "asyncio":
            bridge = AsyncioBridge()
            return App(bridge, Consumer(queue, bridge.wrap(handler), **options))
        return App((BatchConsumer if kind == "batch" else Consumer)(queue, handler, **options))

    return create_app


def charging(cases, kind="trio", orders=1, **options):
    """Register a function that takes `seen` and `charges`, and returns a handler."""

    def register(make_handler):
        def case(local):
            queue, charges = local.create_queue("orders"), []
            local.create_queue("dead")
            for number in range(orders):
                queue.send({"id": number})
            create_app = consuming(make_handler(set(), charges), kind, **options)
            return create_app, lambda: sorted(charges) == list(range(orders))

        cases[make_handler.__name__] = case

    return register


# A handler that is not idempotent.


@charging(BUGS)
def charges_at_once(seen, charges):
    async def charge(order: dict):
        charges.append(order["id"])

    return charge


@charging(BUGS, "batch", orders=5)
def charges_a_batch(seen, charges):
    async def charge(orders: list[dict]):
        await trio.sleep(1)
        charges.extend(order["id"] for order in orders)

    return charge


@charging(BUGS, "asyncio")
def charges_in_asyncio(seen, charges):
    async def charge(order: dict):
        await asyncio.sleep(0.001)
        charges.append(order["id"])

    return charge


@charging(BUGS)
def charges_in_a_thread(seen, charges):
    def charge(order: dict):
        charges.append(order["id"])

    return charge


@charging(BUGS)
def waits_between_the_charge_and_the_mark(seen, charges):
    async def charge(order: dict):
        if order["id"] not in seen:
            charges.append(order["id"])
            await trio.lowlevel.checkpoint()
            seen.add(order["id"])

    return charge


@charging(FIXES, orders=3, dead_letter=DeadLetter("dead", max_receives=3))
def charges_and_marks_together(seen, charges):
    async def charge(message: Message[dict]):
        await trio.sleep(1)
        if message.id not in seen:
            charges.append(message.body["id"])
            seen.add(message.id)

    return charge


# A handler that marks a message as seen before it works.


@charging(BUGS)
def marks_first(seen, charges):
    async def charge(order: dict):
        if order["id"] in seen:
            return
        seen.add(order["id"])
        await trio.sleep(0)
        charges.append(order["id"])

    return charge


@charging(BUGS)
def marks_first_among_many_waits(seen, charges):
    async def call_api():
        for _ in range(5):
            await trio.sleep(0.1)

    async def charge(order: dict):
        await call_api()
        await call_api()
        await call_api()
        if order["id"] not in seen:
            seen.add(order["id"])
            await trio.lowlevel.cancel_shielded_checkpoint()
            charges.append(order["id"])
        await call_api()

    return charge


@charging(BUGS, orders=3)
def marks_first_and_unmarks_in_finally(seen, charges):
    async def charge(order: dict):
        if order["id"] in seen:
            return
        seen.add(order["id"])
        try:
            await trio.sleep(1)
            charges.append(order["id"])
        finally:
            if order["id"] not in charges:
                seen.discard(order["id"])

    return charge


@charging(BUGS)
def marks_first_in_a_context_manager(seen, charges):
    @contextlib.contextmanager
    def claim(key):
        seen.add(key)
        try:
            yield
        except BaseException:
            seen.discard(key)
            raise

    async def charge(order: dict):
        if order["id"] not in seen:
            with claim(order["id"]):
                await trio.sleep(1)
                charges.append(order["id"])

    return charge


@charging(BUGS)
def marks_first_behind_a_shield(seen, charges):
    async def charge(order: dict):
        if order["id"] not in seen:
            seen.add(order["id"])
            with trio.move_on_after(5, shield=True):
                await trio.sleep(1)
                charges.append(order["id"])

    return charge


@charging(BUGS, "asyncio")
def marks_first_in_asyncio(seen, charges):
    async def charge(order: dict):
        if order["id"] not in seen:
            seen.add(order["id"])
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                seen.discard(order["id"])
                raise
            charges.append(order["id"])

    return charge


@charging(BUGS)
def marks_first_in_a_thread(seen, charges):
    def charge(order: dict):
        if order["id"] not in seen:
            seen.add(order["id"])
            try:
                time.sleep(0.001)
                charges.append(order["id"])
            except BaseException:
                seen.discard(order["id"])
                raise

    return charge


@charging(BUGS)
def marks_first_and_works_in_a_thread(seen, charges):
    async def charge(order: dict):
        if order["id"] not in seen:
            seen.add(order["id"])
            await trio.to_thread.run_sync(lambda: charges.append(order["id"]))

    return charge


@charging(FIXES, "asyncio", orders=2)
def marks_last_in_asyncio(seen, charges):
    async def charge(order: dict):
        await asyncio.sleep(0.001)
        if order["id"] not in seen:
            charges.append(order["id"])
            seen.add(order["id"])

    return charge


@charging(FIXES, orders=2)
def marks_last_in_a_thread(seen, charges):
    lock = threading.Lock()

    def charge(order: dict):
        with lock:
            if order["id"] not in seen:
                time.sleep(0.001)
                charges.append(order["id"])
                seen.add(order["id"])

    return charge


# A write that is followed by a publish. tests/testing/test_faults_db.py has the outbox.


def shipping(cases):
    def register(make_handler):
        def case(local):
            local.create_queue("orders").send({"id": 1})
            shipments, saved = local.create_queue("shipments"), set()

            def create_app():
                publisher = Publisher("shipments")
                return App(publisher, Consumer("orders", make_handler(saved, publisher)))

            return create_app, lambda: {json.loads(m.body) for m in shipments.messages()} == {1}

        cases[make_handler.__name__] = case

    return register


@shipping(BUGS)
def saves_and_then_publishes(saved, publisher):
    async def handle(order: dict):
        if order["id"] not in saved:
            saved.add(order["id"])
            await publisher.send(order["id"])

    return handle


@shipping(BUGS)
def saves_and_then_publishes_in_a_thread(saved, publisher):
    def handle(order: dict):
        if order["id"] not in saved:
            saved.add(order["id"])
            publisher.send_sync(order["id"])

    return handle


@shipping(FIXES)
def publishes_each_time(saved, publisher):
    async def handle(order: dict):
        saved.add(order["id"])
        await publisher.send(order["id"])

    return handle


# A handler that assumes order.


def updating(cases, queue="orders", versions=2, **options):
    def register(make_handler):
        def case(local):
            updates, stored = local.create_queue(queue), {}
            for version in range(versions):
                updates.send({"version": version}, group="a" if "fifo" in queue else None)
            create_app = consuming(make_handler(stored), queue=queue, **options)
            return create_app, lambda: stored["version"] == versions - 1

        cases[make_handler.__name__] = case

    return register


@updating(BUGS, concurrency=1)
def overwrites_one_at_a_time(stored):
    async def update(change: dict):
        stored.update(change)

    return update


@updating(BUGS, versions=4, concurrency=1)
def overwrites_unless_it_is_a_duplicate(stored):
    seen = set()

    async def update(message: Message[dict]):
        if message.id not in seen:
            seen.add(message.id)
            stored.update(message.body)

    return update


@updating(FIXES, versions=4)
def keeps_the_highest_version(stored):
    async def update(change: dict):
        await trio.sleep(0.1)
        stored["version"] = max(change["version"], stored.get("version", 0))

    return update


@updating(FIXES, "orders.fifo", versions=4)
def overwrites_from_a_fifo_queue(stored):
    async def update(change: dict):
        await trio.sleep(0.1)
        stored.update(change)

    return update


async def is_correct(case, seed, replicas=1):
    local = LocalAws()
    create_app, check = case(local)
    await run_with_faults(create_app, local, seed=seed, replicas=replicas)
    return check()


def main():
    parser = argparse.ArgumentParser(description="Count the seeds on which each case goes wrong.")
    parser.add_argument("cases", nargs="*", default=[*BUGS, *FIXES])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--replicas", type=int, default=1)
    args = parser.parse_args()
    logging.disable()
    gc.freeze()  # A kill on the real clock is followed by a collection.
    for name in args.cases:
        began, cpu = time.monotonic(), time.process_time()
        wrong = [
            seed
            for seed in range(args.first, args.first + args.seeds)
            if not trio.run(
                is_correct, (BUGS | FIXES)[name], seed, args.replicas, clock=MockClock()
            )
        ]
        took = f"{time.monotonic() - began:.1f} s, {time.process_time() - cpu:.1f} s of CPU"
        print(f"{name}: wrong on {len(wrong)} of {args.seeds} {wrong[:8]}, {took}", flush=True)


if __name__ == "__main__":
    main()
