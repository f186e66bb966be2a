"""Message ids, which an inbox stores for longer than a `LocalAws` lives."""

import random
import uuid

from trioruntime.local import LocalAws


def ids_of_a_run():
    local = LocalAws()
    queue, topic = local.create_queue("orders"), local.create_topic("orders")
    return [destination.send("a") for destination in (queue, topic) * 20]


def test_two_runs_share_no_id_even_with_one_seed():
    state = random.getstate()
    first = ids_of_a_run()
    random.setstate(state)
    assert len({*first, *ids_of_a_run()}) == 80


def test_ids_are_uuids_that_sort_in_the_order_of_sending():
    ids = ids_of_a_run()
    assert ids == sorted(ids)
    assert {uuid.UUID(each).version for each in ids} == {4}
