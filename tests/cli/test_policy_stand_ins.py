"""`LocalAws` serves neither ECS nor RDS, so stand-ins check their calls against the policy."""

from fnmatch import fnmatchcase
from urllib.parse import parse_qs

import pytest

from tests.cli.policies import grants, policy_of
from tests.ecs.test_protection import PROTECT, RELEASE, Agent, worker
from tests.sqs.helpers import fill
from trioruntime.aws import AwsClient
from trioruntime.cli._iam import Deployment
from trioruntime.db import BlockingDatabase, rds_iam
from trioruntime.http import HttpServer
from trioruntime.local import LocalAws

ACCOUNT = "123456789012"
WHERE = Deployment(account=ACCOUNT, region="eu-west-1", ecs_clusters=["shop"], rds_ids=["db-X"])


def allows(statements, action, arn):
    return any(
        each["Action"] == action and fnmatchcase(arn, each["Resource"]) for each in statements
    )


@pytest.mark.parametrize("removed", [None, "ecs:UpdateTaskProtection"])
async def test_task_protection_needs_its_policy(removed, start, monkeypatch):
    agent = Agent()
    policy = policy_of(worker(agent), WHERE)
    statements = [each for each in grants(policy) if each["Action"] != removed]
    # The agent makes this one call with the task's role, to protect and to release.
    task = f"arn:aws:ecs:eu-west-1:{ACCOUNT}:task/shop/0123abcd"
    if not allows(statements, "ecs:UpdateTaskProtection", task):
        agent.answer = 400, {"error": {"Code": "AccessDeniedException", "Message": "denied"}}
    server = await start(HttpServer(agent, port=0))
    monkeypatch.setenv("ECS_AGENT_URI", f"{server.url}/api/task")
    local = LocalAws(policy={**policy, "Statement": statements})
    fill(queue := local.create_queue("orders"), "0")
    agent.may_end.set()
    with local.standing_in():
        async with worker(agent).running():
            await queue.wait_for(acked=1)
    state = "unprotected" if removed else "protected"
    assert agent.log == [PROTECT, f"began {state}", f"ended {state}", RELEASE]
    assert not local.denials


@pytest.mark.parametrize(
    ("host", "client_region"),
    [
        ("db.abc.us-west-2.rds.amazonaws.com", None),
        ("db.abc.us-west-2.rds.amazonaws.com", "us-east-2"),
        ("db.example", "us-east-2"),
    ],
)
async def test_the_policy_of_rds_iam_allows_the_login_that_its_token_asks_for(host, client_region):
    get_url = rds_iam(f"postgresql://a%2Bb@{host}/shop", aws=AwsClient(region=client_region))
    [grant] = grants(policy_of(BlockingDatabase(get_url), WHERE))
    # RDS takes the action, the user and the region from the token.
    token = parse_qs((await get_url()).password.partition("?")[2])
    [action], [user], [scope] = token["Action"], token["DBUser"], token["X-Amz-Credential"]
    *_, region, service, _ = scope.split("/")
    assert grant["Action"] == f"{service}:{action}"
    assert grant["Resource"] == f"arn:aws:{service}:{region}:{ACCOUNT}:dbuser:db-X/{user}"
