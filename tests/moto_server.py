"""moto's server, as a process of its own on loopback."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import botocore.session
import pytest

REGION = "us-east-1"
ALLOW_ALL = {
    "Version": "2012-10-17",
    "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}],
}

# It ends when its input closes, so it can't outlive a test run that was killed.
PROGRAM = """
import logging, os, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
os._exit(0)
"""


def session_with(access_key, secret_key):
    session = botocore.session.Session()
    session.set_credentials(access_key, secret_key)
    session.set_config_variable("region", REGION)
    return session


@dataclass(frozen=True)
class SignedMoto:
    """A server that checks signatures, and the keys of a user who may do anything there."""

    url: str
    access_key: str
    secret_key: str

    def session(self):
        return session_with(self.access_key, self.secret_key)


@contextmanager
def running_moto(**environment):
    """Yield the URL of a fresh server."""
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM],
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            port = process.stdout.readline().strip()
            assert re.fullmatch(r"\d+", port), "moto's server did not start: see its stderr"
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def moto_url():
    """A server that takes any keys. Tests share it, so each needs names of its own."""
    with running_moto() as url:
        yield url


@pytest.fixture(scope="session")
def signed_moto():
    # moto begins to check after this many calls: the three that make the user.
    with running_moto(INITIAL_NO_AUTH_ACTION_COUNT="3") as url:
        iam = session_with("testing", "testing").create_client("iam", endpoint_url=url)
        iam.create_user(UserName="tests")
        iam.put_user_policy(
            UserName="tests", PolicyName="all", PolicyDocument=json.dumps(ALLOW_ALL)
        )
        key = iam.create_access_key(UserName="tests")["AccessKey"]
        iam.close()
        yield SignedMoto(url, key["AccessKeyId"], key["SecretAccessKey"])
