import functools
import gc
import os

import botocore.session
import pytest

from tests.loops import use_loop
from tests.postgres_server import find_programs, running_postgres


@pytest.fixture(scope="session", autouse=True)
def share_botocore_models():
    """Give every botocore session the same loader, so that each model file is parsed once."""
    with pytest.MonkeyPatch.context() as patch:
        create_loader = functools.cache(botocore.session.create_loader)
        patch.setattr(botocore.session, "create_loader", create_loader)
        yield


@pytest.fixture(scope="module", autouse=True)
def collect_garbage():
    """Collect each file's garbage at its end, so that a leak's warning is not blamed on another.

    What exists before the file starts is frozen. Otherwise each full collection would spend about
    a second on the imported modules and the collected tests.
    """
    gc.freeze()
    yield
    gc.collect()


@pytest.fixture(scope="session")
def postgres():
    if not find_programs():
        assert not os.environ.get("CI"), "CI needs PostgreSQL"
        pytest.skip("PostgreSQL is not installed, so only the SQLite tests run")
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["trio", "thread"])
def loop_kind(request, monkeypatch):
    """Run the test on both kinds of asyncio loop that a bridge may use."""
    use_loop(monkeypatch, request.param)
    return request.param
