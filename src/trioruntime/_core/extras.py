"""Imports that need one of the package's extras."""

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
