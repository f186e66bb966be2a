"""Runs every Python block of the README and the manual. CONTRIBUTING.md gives the rules."""

import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from tests.postgres_server import find_programs, running_postgres
from tests.samples.blocks import joined, python_blocks

ROOT = Path(__file__).parent.parent
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    # tests/django/test_manual.py runs the samples of django.md.
    if python_blocks(page.read_text()) and page.name != "django.md"
]


@pytest.fixture(scope="module")
def postgres():
    if not find_programs():
        assert not os.environ.get("CI"), "CI needs PostgreSQL"
        pytest.skip("PostgreSQL is not installed, and this page uses DATABASE_URL")
    with running_postgres() as server:
        yield server


def create_database(postgres, name):
    url = postgres.url().replace("+psycopg", "")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f'CREATE DATABASE "{name}"')
    return f"{url.rpartition('/')[0]}/{name}"


def run(command, directory, **variables):
    """Return the command's output if it fails, and otherwise an empty string."""
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    result = subprocess.run(
        command,
        cwd=directory,
        env={**os.environ, "PYTHONPATH": path, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=100,
    )
    return f"{result.stdout}\nExit status {result.returncode}" if result.returncode else ""


def find_problems(page, directory, **variables):
    blocks = python_blocks(page.read_text())
    # Each block is checked with only those before it, so that it cannot lean on a later one.
    files = [directory / f"up_to_line_{block.line}.py" for block in blocks]
    for count, file in enumerate(files, 1):
        file.write_text(joined(blocks[:count]))
    ruff = ["ruff", "check", "--isolated", "--no-cache", "--select=F821", "--output-format=concise"]
    return run([sys.executable, "-m", *ruff, "--target-version=py311", *files], directory) or run(
        [sys.executable, "-m", "tests.samples.runner", page], directory, **variables
    )


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_of_a_page_run(page, tmp_path, request):
    variables = {}
    if "DATABASE_URL" in joined(python_blocks((ROOT / page).read_text())):
        postgres = request.getfixturevalue("postgres")
        variables["DATABASE_URL"] = create_database(postgres, Path(page).stem)
    if problems := find_problems(ROOT / page, tmp_path, **variables):
        pytest.fail(problems, pytrace=False)


APP = "import trio\nfrom trioruntime import App, Periodic, Resource\n"
BROKEN_PAGES = {
    "a name from a later block": (["def f():\n    return g()", "g = int"], "Undefined name `g`"),
    "an App that cannot start": ([APP + "App(Resource(lambda: 1 / 0))"], "ZeroDivisionError"),
    "an App that logs an error": (
        [APP + "async def tick():\n    1 / 0\ntrio.run(App(Periodic(tick, every=9)).serve)"],
        "a tick failed",
    ),
    "a test that fails": (["def test_it():\n    assert False"], "1 failed"),
}


@pytest.mark.parametrize(("sources", "says"), BROKEN_PAGES.values(), ids=BROKEN_PAGES)
def test_a_broken_sample_is_caught(sources, says, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("".join(f"```python\n{source}\n```\n\n" for source in sources))
    assert says in find_problems(page, tmp_path)
