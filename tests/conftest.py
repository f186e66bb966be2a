import os

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["pytester", "tests.fixtures", "tests.moto_server"]

# botocore's defaults reach for a metadata address and for AWS, so this comes before it loads.
for name in [name for name in os.environ if name.startswith("AWS_") or "_PROXY" in name.upper()]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)

# `make test-all` chooses the full profile. A test that needs more examples than the others
# multiplies `settings.default.max_examples`.
settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("full", settings.get_profile("quick"), max_examples=100)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Add a worker for `make test`, whose tests wait for a third of their time."""
    cores = yield
    return cores + ("not slow" in config.option.markexpr)
