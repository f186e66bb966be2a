import pytest
from shop.models import Product, Shipment
from shop.worker import create_app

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
