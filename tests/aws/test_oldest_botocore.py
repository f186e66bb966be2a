"""The client's tests, run again with the oldest botocore that pyproject.toml allows."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).parent.parent.parent
TESTS = [f"tests/aws/test_{name}.py" for name in ("credentials", "regions", "settings")]
TESTS.append("tests/aws/test_client.py::test_the_stand_ins_dialects_equal_botocores_models")

# These need botocore to renew a role's keys before their stated expiry, which came later.
NEED_A_NEWER_BOTOCORE = [
    "test_a_containers_keys_are_replaced_when_they_expire",
    "test_a_role_is_assumed_again_when_its_keys_expire",
]


def python(*arguments, packages):
    environment = os.environ | {"PYTHONPATH": f"{packages}{os.pathsep}{CHECKOUT / 'src'}"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def oldest_botocore():
    required = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    [botocore] = [line for line in required if line.startswith("botocore>=")]
    return botocore.removeprefix("botocore>=")


def test_the_client_works_with_the_oldest_botocore(tmp_path):
    version = oldest_botocore()
    wanted = [f"botocore=={version}", f"boto3=={version}"]
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path, *wanted, packages=tmp_path)
    found = python("-c", "import botocore; print(botocore.__version__)", packages=tmp_path)
    assert found.strip() == version
    selection = " and ".join(f"not {name}" for name in NEED_A_NEWER_BOTOCORE)
    python("-m", "pytest", "-q", *TESTS, "-k", selection, packages=tmp_path)
