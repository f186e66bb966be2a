import pytest
from shop.models import Product, Shipment
from shop.worker import create_app

from trioruntime.testing import run_with_faults

# The worker's threads see only what has committed.
pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def queue(local_aws):
    local_aws.create_queue("shop-dead")
    return local_aws.create_queue("shop-orders")


@pytest.fixture
def order(client):
    Product.objects.create(sku="mug", stock=3)
    return lambda quantity: client.post("/orders", {"product": "mug", "quantity": quantity})


def shipped():
    return sorted(Shipment.objects.values_list("order__quantity", flat=True))


async def test_only_an_order_that_is_accepted_ships(order, queue, start):
    assert [order(quantity).status_code for quantity in (4, 0, 2)] == [409, 400, 202]
    await start(create_app())
    await queue.wait_for(acked=1)
    assert (shipped(), queue.statistics().sent) == ([2], 1)


@pytest.mark.parametrize("seed", range(4))
async def test_each_order_ships_once_despite_duplicates_and_kills(order, queue, local_aws, seed):
    assert [order(quantity).status_code for quantity in (1, 3, 2)] == [202, 409, 202]
    await run_with_faults(create_app, local_aws, seed=seed, timeout=60)
    assert shipped() == [1, 2]
