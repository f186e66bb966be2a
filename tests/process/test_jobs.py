"""How functions and their arguments reach a worker."""

import os
import subprocess
import sys
import tracemalloc

import pytest

from tests.process.functions import Unloadable, peak_traced_memory
from tests.process.test_programs import PATH
from trioruntime.process import ProcessPool

SIZE = 8 * 2**20


async def test_the_only_copy_of_a_large_argument_is_the_workers():
    argument = bytes(SIZE)
    async with ProcessPool(1, init=tracemalloc.start).running() as pool:
        tracemalloc.start()
        try:
            in_worker = await pool.run(peak_traced_memory, argument)
            in_parent = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert SIZE < in_worker + in_parent < 2 * SIZE


async def test_large_values_go_there_and_back_whole():
    data = os.urandom(SIZE)
    values = [data, bytearray(data), data.hex(), list(range(100_000)), b""]
    async with ProcessPool(1).running() as pool:
        assert await pool.run(list, values) == values


async def test_a_job_that_fails_to_load_half_way_does_not_disturb_the_next():
    async with ProcessPool(1).running() as pool:
        pid = await pool.run(os.getpid)
        with pytest.raises(ValueError, match="not a number"):
            await pool.run(print, Unloadable(), bytes(SIZE))
        assert await pool.run(os.getpid) == pid


FILES = {
    "settings.py": 'INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]',
    "jobs.py": """
from django.contrib.auth.models import User

def name(text: str) -> str:
    return User(username=text).get_username()
""",
    "main.py": """
import django, trio
from trioruntime.process import ProcessPool

async def main():
    django.setup()
    import jobs
    pool = ProcessPool(1, init=django.setup)
    name = pool.wrap(jobs.name)
    async with pool.running():
        print(await name("ada"))

if __name__ == "__main__":
    trio.run(main)
""",
}


@pytest.mark.slow
def test_init_runs_before_a_wrapped_functions_module_is_imported(tmp_path):
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    variables = {**os.environ, "PYTHONPATH": PATH, "DJANGO_SETTINGS_MODULE": "settings"}
    output = subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path, env=variables)
    assert output == b"ada\n"
