import pytest


@pytest.fixture
def queue(local_aws):
    return local_aws.create_queue("orders")


@pytest.fixture
def fifo(local_aws):
    return local_aws.create_queue("orders.fifo", content_based_deduplication=True)
