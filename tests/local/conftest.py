import pytest

from tests.local.helpers import Remote
from trioruntime.aws import AwsClient
from trioruntime.local import LocalAws


@pytest.fixture
def local():
    return LocalAws()


@pytest.fixture
async def aws(local):
    with local.standing_in():
        client = AwsClient()
    async with client:
        yield client.with_options(attempts=1, timeout=100)


@pytest.fixture
def queue(local):
    return local.create_queue("orders")


@pytest.fixture
def remote(aws, queue):
    return Remote(aws, queue.url)
