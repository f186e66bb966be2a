"""Runs examples/orders as the Dockerfile and the manifests of docs/deployment.md say to."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import psycopg
import pytest
import trio
import yaml

from tests.process.watching import until
from tests.test_docs import ROOT, blocks
from tests.test_samples import create_database
from trioruntime.local import LocalAws

PAGE = "docs/deployment.md"
DOCKERFILE = (ROOT / "examples/orders/Dockerfile").read_text()
IMAGE_COMMAND = json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.M)[1])
IMAGE_VARIABLES = dict(
    each.split("=") for each in shlex.split(re.search(r"^ENV (.*)", DOCKERFILE, re.M)[1])
)
[TASK] = map(json.loads, blocks(PAGE, "json"))
[POLICY] = map(json.loads, blocks("docs/permissions.md", "json"))
POD, _, SCALED_JOB = (each for block in blocks(PAGE, "yaml") for each in yaml.safe_load_all(block))
PODS = {"pod": POD["spec"], "job": SCALED_JOB["spec"]["jobTargetRef"]["template"]["spec"]}

# The keys stand in for the role. The rest keeps the service on loopback, at free ports.
LOOPBACK = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HTTP_HOST": "127.0.0.1",
    "HTTP_PORT": "0",
    "PROBE_PORT": "0",
}


@dataclass
class Container:
    command: list
    variables: dict
    secrets: list


def read_container(manifest):
    if manifest == "task":
        [container] = TASK["containerDefinitions"]
        entries = container["environment"] + container.get("secrets", [])
    else:
        [container] = PODS[manifest]["containers"]
        # Kubernetes sets this in every container.
        entries = [*container["env"], {"name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1"}]
    return Container(
        container.get("command", IMAGE_COMMAND),
        IMAGE_VARIABLES | {each["name"]: each["value"] for each in entries if "value" in each},
        [each["name"] for each in entries if "valueFrom" in each],
    )


@contextlib.asynccontextmanager
async def deployed(manifest, database_url, directory):
    """Yield the process, its queue and a function that waits for a pattern in its output."""

    async def logged(pattern):
        await until(lambda: re.search(pattern, log.read_text()) or process.poll() is not None)
        found = re.search(pattern, log.read_text())
        assert found, log.read_text()
        return found

    container, local, log = read_container(manifest), LocalAws(policy=POLICY), directory / "log"
    assert container.secrets == ["DATABASE_URL"]
    (directory / "app/orders").mkdir(parents=True)
    for file in ROOT.glob("examples/orders/*.py"):
        shutil.copy(file, directory / "app/orders")
    for name in ("orders", "orders-dead", "orders-reports"):
        local.create_queue(name)
    async with local.serving() as url:
        supplied = {**LOOPBACK, "AWS_ENDPOINT_URL": url, "DATABASE_URL": database_url}
        program, *arguments = container.command
        with log.open("w") as output:
            process = await trio.lowlevel.open_process(
                [Path(sys.executable).with_name(program), *arguments],
                cwd=directory / "app",
                env=container.variables | supplied,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            yield process, local.queues["orders"], logged
        finally:
            process.kill()
            await process.wait()
    assert {"DeleteMessageBatch", "PutLogEvents"} <= {call.operation for call in local.calls}
    assert not local.denials
    # The image's user cannot write there.
    assert [each.name for each in (directory / "app").iterdir()] == ["orders"]


@pytest.mark.slow
@pytest.mark.parametrize("manifest", ["pod", "task"])
async def test_the_service_ships_an_order_and_stops_cleanly(manifest, postgres, tmp_path):
    database_url = create_database(postgres, f"deployed_{manifest}")
    async with deployed(manifest, database_url, tmp_path) as (process, queue, logged):
        await logged("orders started")
        api = (await logged(r"api is listening at (http://[\d.:]+)"))[1]
        probes = (await logged(r"probes is listening at (http://[\d.:]+)"))[1]
        async with httpx.AsyncClient(trust_env=False, timeout=20) as client:
            for path in ("healthz", "readyz"):
                assert (await client.get(f"{probes}/{path}")).status_code == 200
            await client.post(f"{api}/orders", json={"id": "a1", "sku": "tea"})
            await queue.wait_for(acked=1)
            assert (await client.get(f"{api}/orders/a1")).json()["shipped"]
            process.terminate()
            if manifest == "pod":
                # Kubernetes still sends requests after the pod has stopped being ready.
                while (await client.get(f"{probes}/readyz")).status_code == 200:
                    pass
                async with httpx.AsyncClient(trust_env=False, timeout=20) as late:
                    assert (await late.get(f"{api}/orders/a1")).status_code == 200
        assert await process.wait() == 0


@pytest.mark.slow
async def test_the_job_ships_an_order_and_exits_by_itself(postgres, tmp_path):
    database_url = create_database(postgres, "deployed_job")
    async with deployed("job", database_url, tmp_path) as (process, queue, logged):
        await logged("orders-job started")
        with psycopg.connect(database_url) as connection:
            connection.execute("INSERT INTO orders VALUES ('a1', 'tea', 1)")
        queue.send({"id": "a1", "sku": "tea"})
        await logged("shipped order a1")
        with trio.fail_after(60):
            assert await process.wait() == 0


@pytest.mark.parametrize("manifest", ["pod", "job", "task"])
def test_a_manifest_sets_the_region_that_boto3_reads(manifest):
    variables = read_container(manifest).variables
    assert variables["AWS_DEFAULT_REGION"] == variables["AWS_REGION"]


@pytest.mark.parametrize("manifest", PODS)
def test_a_pod_names_the_account_that_has_the_role(manifest):
    assert PODS[manifest]["serviceAccountName"] == "orders"
