"""An App that holds several databases, each under its own name."""

from collections.abc import Mapping
from typing import Any, Unpack

from .. import App, ComponentOptions, ConfigError
from .._core.validation import NAME_RULE, is_name
from ._interface import AbstractDatabase


class Databases(App):
    """Owns each `Database` or `BlockingDatabase` of *databases*, which takes its key as its name.

    They open in order, and a failure closes those that are open already.
    """

    default_name = "databases"

    def __init__(
        self, databases: Mapping[str, AbstractDatabase], **options: Unpack[ComponentOptions]
    ) -> None:
        super().__init__(**options)
        subject = f"Databases {self.name!r}"
        if not (isinstance(databases, Mapping) and databases):
            raise ConfigError(f"{subject}: databases must be a dict with one or more entries")
        for name, database in databases.items():
            if not is_name(name):
                raise ConfigError(f"{subject}: a name must be {NAME_RULE}, got {name!r}")
            if not isinstance(database, AbstractDatabase):
                # The value may be a URL with a password, so the error does not quote it.
                kinds = "a Database or a BlockingDatabase, or a DjangoDatabase"
                raise ConfigError(f"{subject}: {name!r} must be {kinds}")
            # A database that is already in an App keeps its name, and `add` refuses it.
            if database.app is None:
                database._take_name(name)
            self.add(database)

    def __getitem__(self, name: str) -> Any:
        """Return that database. A `KeyError` lists the known names."""
        return super().__getitem__(name)
