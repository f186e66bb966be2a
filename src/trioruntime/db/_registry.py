"""Several databases under their names."""

from collections.abc import Mapping
from typing import Any, Unpack

from .._core.app import App
from .._core.component import NAME_RULE, ComponentOptions, is_name
from .._core.errors import ConfigError
from ._base import BaseDatabase


class Databases(App):
    """Owns each `Database` or `BlockingDatabase` of *databases*, which takes its key as its name.

    They open in order, and a failure closes those that are open already.
    """

    default_name = "databases"

    def __init__(
        self, databases: Mapping[str, BaseDatabase], **options: Unpack[ComponentOptions]
    ) -> None:
        super().__init__(**options)
        subject = f"Databases {self.name!r}"
        if not (isinstance(databases, Mapping) and databases):
            raise ConfigError(f"{subject}: databases must be a dict with one or more entries")
        for name, database in databases.items():
            if not is_name(name):
                raise ConfigError(f"{subject}: a name must be {NAME_RULE}, got {name!r}")
            if not isinstance(database, BaseDatabase):  # It may be a URL, so it is not quoted.
                raise ConfigError(f"{subject}: {name!r} must be a Database or a BlockingDatabase")
            if database.app is None:
                database.name = name
            self.add(database)

    def __getitem__(self, name: str) -> Any:
        """Return that database. A `KeyError` lists the known names."""
        return super().__getitem__(name)
