"""Imports that need one of the package's extras."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import ConfigError


class MissingExtra(ConfigError, ImportError):
    """Something was used whose dependencies are not installed."""


@contextmanager
def needing_extra(extra: str, subject: str) -> Iterator[None]:
    """Turn a missing module in the block into an error that names *extra*."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{subject} needs {error.name}; install trioruntime with its {extra!r} extra, as in "
            f"pip install '.[{extra}]'"
        ) from error


def set_up_django() -> None:
    """Load Django's apps if the environment names its settings, so that models can be imported."""
    if not os.environ.get("DJANGO_SETTINGS_MODULE"):
        return
    with needing_extra("django", "DJANGO_SETTINGS_MODULE"):
        import django
        from django.apps import apps
    # A second call would configure logging again.
    if not apps.ready:
        django.setup()
