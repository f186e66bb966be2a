"""Runs the samples of docs/django.md, which are the files of a project."""

import os
import subprocess
import sys
from pathlib import Path

import django
import pytest

from tests.samples.blocks import python_blocks

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/django.md"

READERS_FILES = {
    "settings.py": """
INSTALLED_APPS = ["trioruntime.django", "shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
""",
    "shop/models.py": """
from django.db import models

class Order(models.Model):
    shipped = models.BooleanField(default=False)
""",
    "test_service.py": """
import pytest
from shop.service import Order, app, place_order

@pytest.mark.django_db(transaction=True)
async def test_an_order_ships(local_aws, start):
    queue = local_aws.create_queue("shipments")
    place_order()
    await start(app)
    await queue.wait_for(acked=1)
    assert Order.objects.get().shipped
""",
}

NEEDS_TASKS = pytest.mark.skipif(django.VERSION < (6, 0), reason="django.tasks needs Django 6")


@pytest.mark.parametrize(
    "tests", ["test_service.py", pytest.param("test_tasks.py", marks=NEEDS_TASKS)]
)
def test_the_samples_run(tmp_path, tests):
    (tmp_path / "shop").mkdir()
    samples = [(block.file_name, block.source) for block in python_blocks(PAGE.read_text())]
    for name, source in [*READERS_FILES.items(), *samples]:
        with (tmp_path / name).open("a") as file:
            file.write(source)
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", "-o", "trio_mode=true", tests],
        cwd=tmp_path,
        env=os.environ | {"DJANGO_SETTINGS_MODULE": "settings"},
        capture_output=True,
        text=True,
    )
    assert "1 passed" in ended.stdout, ended.stdout + ended.stderr
