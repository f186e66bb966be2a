"""What the core assumes about Trio beyond its documentation."""

import trio

from trioruntime._core.signals import in_main_task


def test_the_main_task_is_told_from_child_and_system_tasks():
    found = {}

    async def record(kind, done):
        found[kind] = in_main_task()
        done.set()

    async def main():
        await record("main", trio.Event())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(record, "child", trio.Event())
        done = trio.Event()
        trio.lowlevel.spawn_system_task(record, "system", done)
        await done.wait()

    trio.run(main)
    assert found == {"main": True, "child": False, "system": False}
