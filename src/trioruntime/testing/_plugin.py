"""The pytest plugin. Every run of pytest loads it, so it imports nothing heavy until it is used."""

from __future__ import annotations

import inspect
import logging
import os
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest
import trio

from .. import Component
from .._core.component import lifecycle_of, require_component
from ._leaks import check_for_leaks
from ._observations import Observations
from ._timeline import latest_timeline

if TYPE_CHECKING:
    from ..local import LocalAws


logger = logging.getLogger("trioruntime")

# The name of the fixture that looks for leaked tasks. `start` depends on it, so a test that has
# this fixture is one that uses our `start`, and not another of the same name.
LEAK_CHECK = "_trioruntime_leak_check"

# With these variables, an AWS client that `LocalAws` does not serve finds no real credentials, and
# connects to a loopback port on which nothing listens.
OFFLINE_ENVIRONMENT = {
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
        """Replace *fixture* with one that fails and names the missing extra."""

        def missing() -> None:
            pytest.fail(f"{fixture.__name__} needs trioruntime's 'testing' extra", pytrace=False)

        return pytest.fixture(missing, name=fixture.__name__)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Run a test that uses our `start` on Trio, with or without `trio_mode`."""
    if not config.pluginmanager.hasplugin("trio"):
        return
    for item in items:
        is_async = inspect.iscoroutinefunction(getattr(item, "obj", None))
        if is_async and LEAK_CHECK in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.trio)


def pytest_runtest_setup() -> None:
    latest_timeline.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    """Add the timeline of its last `run_with_faults` to the report of a test that has failed."""
    report = yield
    if report.failed and report.when == "call" and latest_timeline:
        path = os.path.relpath(item.path, item.config.invocation_params.dir)
        command = shlex.join(["pytest", f"{path}::{item.nodeid.partition('::')[2]}"])
        text = f"{latest_timeline[0].summary()}\nReplay it with: {command}"
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("run_with_faults", text)
        else:
            report.sections.append(("run_with_faults", text))
    return report


@pytest.fixture
def observations() -> Observations:
    """What every component given to `start` has observed. It is also an observer."""
    return Observations()


@pytest.fixture
def local_aws(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator[LocalAws]:
    """A `LocalAws` that serves every AWS component. Other AWS clients cannot connect."""
    from ..local import LocalAws

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in OFFLINE_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    test = request.node
    is_on_trio = test.get_closest_marker("trio") and inspect.iscoroutinefunction(test.obj)
    if is_on_trio and LEAK_CHECK not in request.fixturenames:
        # This fixture is synchronous, so that tests outside Trio can use it too. It cannot see
        # Trio's tasks, so the check wraps the test function.
        monkeypatch.setattr(test, "obj", check_for_leaks()(test.obj))
    local = LocalAws()
    # `LocalQueue.wait_for` quotes the last logged error when it times out.
    remember_error = local._account.remember_error
    logger.addFilter(remember_error)
    with local.standing_in():
        yield local
    logger.removeFilter(remember_error)


@trio_fixture  # type: ignore[untyped-decorator]
async def _trioruntime_leak_check() -> AsyncIterator[None]:
    async with check_for_leaks():
        yield  # noqa: ASYNC119 - pytest-trio finishes its fixtures


@trio_fixture  # type: ignore[untyped-decorator]
async def start(
    _trioruntime_leak_check: None, observations: Observations
) -> AsyncIterator[Callable[[Component], Awaitable[Component]]]:
    """`await start(app)` runs it and returns it. Teardown stops it, and looks for leaks."""
    started: list[Component] = []

    async def start_component(component: Component) -> Component:
        require_component("start", component)
        lifecycle_of(component).add_observer(observations)
        await nursery.start(component.serve)
        started.append(component)
        return component

    async with trio.open_nursery() as nursery:
        yield start_component  # noqa: ASYNC101, ASYNC119 - a fixture has a task of its own
        for component in reversed(started):
            await component.stop()
