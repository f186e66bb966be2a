"""The pytest plugin. Every run of pytest loads it, so it imports nothing heavy until it is used."""

from __future__ import annotations

import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest
import trio

from .._core.component import Component, require_component
from .._core.logs import logger
from ._leaks import finding_leaks
from ._observations import Observations

if TYPE_CHECKING:
    from ..local import LocalAws

LEAK_CHECK = "_trioruntime_leak_check"
NOWHERE = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}

try:
    from pytest_trio import trio_fixture
except ImportError:

    def trio_fixture(fixture: Any) -> Any:
        def missing() -> None:
            pytest.fail(f"{fixture.__name__} needs trioruntime's 'testing' extra", pytrace=False)

        return pytest.fixture(missing, name=fixture.__name__)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Run a test that uses our `start` on Trio, with or without `trio_mode`."""
    for item in items if config.pluginmanager.hasplugin("trio") else ():
        is_async = inspect.iscoroutinefunction(getattr(item, "obj", None))
        if is_async and LEAK_CHECK in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.trio)


@pytest.fixture
def observations() -> Observations:
    """What every component given to `start` has observed. It is also an observer."""
    return Observations()


@pytest.fixture
def local_aws(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator[LocalAws]:
    """A `LocalAws` that serves every AWS component. Other AWS clients are pointed at nothing."""
    from ..local import LocalAws

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in NOWHERE.items():
        monkeypatch.setenv(name, value)
    test = request.node
    is_on_trio = test.get_closest_marker("trio") and inspect.iscoroutinefunction(test.obj)
    if is_on_trio and LEAK_CHECK not in request.fixturenames:
        monkeypatch.setattr(test, "obj", finding_leaks()(test.obj))
    local = LocalAws()
    logger.addFilter(note := local._account.note_record)
    with local.standing_in():
        yield local
    logger.removeFilter(note)


@trio_fixture  # type: ignore[untyped-decorator]
async def _trioruntime_leak_check() -> AsyncIterator[None]:
    async with finding_leaks():
        yield  # noqa: ASYNC119 - pytest-trio finishes its fixtures


@trio_fixture  # type: ignore[untyped-decorator]
async def start(
    _trioruntime_leak_check: None, observations: Observations
) -> AsyncIterator[Callable[[Component], Awaitable[Component]]]:
    """`await start(app)` runs it and returns it. Teardown stops it, and looks for leaks."""
    started: list[Component] = []

    async def start(component: Component) -> Component:
        require_component("start", component)
        component._lifecycle.own_observers += (observations,)
        component._lifecycle.gather_observers()
        await nursery.start(component.serve)
        started.append(component)
        return component

    async with trio.open_nursery() as nursery:
        yield start  # noqa: ASYNC101, ASYNC119 - a fixture has a task of its own
        for component in reversed(started):
            await component.stop()
