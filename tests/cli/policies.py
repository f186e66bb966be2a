"""Runs an App under the policy that `describe` gives it, and under each smaller one."""

from contextlib import suppress

import trio

from trioruntime import ComponentError
from trioruntime.aws import AwsError
from trioruntime.cli._description import Facts, describe_app
from trioruntime.cli._iam import Deployment, least_policy
from trioruntime.local import LocalAws

WHERE = Deployment(account="123456789012", region="eu-west-1")


def policy_of(app, where=WHERE, **facts):
    return least_policy(describe_app(app, Facts(**facts)).needs, where)[0]


def grants(policy):
    """Return a statement for each pair of an action and a resource that *policy* allows."""
    return [
        {**statement, "Action": action, "Resource": resource}
        for statement in policy["Statement"]
        for action in statement["Action"]
        for resource in statement["Resource"]
    ]


async def check_least(make_app, exercise, **facts):
    """`exercise(local, app)` must meet no denial, and must meet one if any grant is taken away."""

    async def denials_under(statements):
        local = LocalAws(policy={"Version": "2012-10-17", "Statement": statements})
        with local.standing_in():
            await exercise(local, make_app(), statements is everything)
        return {each.action for each in local.denials}

    everything = grants(policy_of(make_app(), **facts))
    assert everything
    assert await denials_under(everything) == set()
    for grant in everything:
        denied = await denials_under([each for each in everything if each is not grant])
        assert grant["Action"] in denied, grant


async def run_for(app, seconds, is_allowed, use=None):
    """Run *app* and call *use*. Only without every permission may that fail."""
    with suppress(*() if is_allowed else (ComponentError, AwsError)):
        async with app.running():
            if use is not None:
                await use()
            await trio.sleep(seconds)
