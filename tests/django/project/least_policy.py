"""Runs a task without each action of the described policy in turn. Each run must meet a denial."""

import django
import trio

from tests.cli.policies import grants, policy_of, run_for
from tests.process.watching import until
from trioruntime.local import LocalAws


async def main():
    from shop.tasks import fail_once

    from trioruntime.django import create_app

    policy = policy_of(create_app())
    for action in sorted({each["Action"] for each in grants(policy)}):
        others = [each for each in grants(policy) if each["Action"] != action]
        local = LocalAws(auto_create=True, policy={**policy, "Statement": others})
        await trio.to_thread.run_sync(fail_once.enqueue)
        with local.standing_in():
            await run_for(create_app(), 0, False, lambda local=local: until(lambda: local.denials))
        assert {each.action for each in local.denials} == {action}
        print(action, "is needed")


if __name__ == "__main__":
    django.setup()
    trio.run(main)
