"""From `module:app` to a component."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import click

from .. import Component, ConfigError, State

NOT_THE_USERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, importlib.__file__, "<frozen")


class Mistake(click.ClickException):
    """A bad setting or target."""

    exit_code = 2


def load(target: str) -> Component:
    """Return the component that *target* names or makes. Raises `Mistake` if there is none."""
    module_name, _, name = target.partition(":")
    parts = module_name.split(".")
    if not all(parts) or "/" in module_name or not name.isidentifier():
        raise Mistake(f"the target must be MODULE:APP, such as service:app; got {target!r}")
    sys.path.insert(0, os.getcwd())
    with _users_code(f"importing {module_name}"):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise _no_module(module_name) from None
    if not hasattr(module, name):
        raise Mistake(f"module {module_name!r} has no attribute {name!r}")
    found = getattr(module, name)
    if not isinstance(found, Component):
        found = _make(target, found)
    if not hasattr(found, "_lifecycle"):
        raise Mistake(f"{target}: {type(found).__name__} must call super().__init__()")
    if found.app is not None:
        raise Mistake(f"{target} is a member of {found.app.name}; run that instead")
    if found.state is not State.NEW:
        raise Mistake(f"{target} has already run; guard trio.run with __name__ == '__main__'")
    return found


def _no_module(name: str) -> Mistake:
    hint = "; leave out the .py" if name.endswith(".py") else ""
    return Mistake(f"there is no module {name!r} in {os.getcwd()} or on Python's path{hint}")


def _make(target: str, factory: object) -> Component:
    if not callable(factory):
        raise Mistake(f"{target} is of type {type(factory).__name__}, not an App or a component")
    if inspect.iscoroutinefunction(factory):
        raise Mistake(f"{target} is async; make it a plain function that returns an App")
    try:
        inspect.signature(factory).bind()
    except (TypeError, ValueError):
        raise Mistake(f"{target} is not a component, nor a factory without arguments") from None
    with _users_code(f"calling {target}"):
        made = factory()
    if not isinstance(made, Component):
        raise Mistake(f"{target} returned {type(made).__name__}, not an App or a component")
    return made


@contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except Mistake:
        raise
    except ConfigError as error:
        raise Mistake(str(error)) from None
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        _keep_users_frames(report)
        raise Mistake(f"{doing} failed:\n{''.join(report.format()).rstrip()}") from None


def _keep_users_frames(report: traceback.TracebackException) -> None:
    report.stack[:] = [at for at in report.stack if not at.filename.startswith(NOT_THE_USERS)]
    for linked in (report.__cause__, report.__context__, *(report.exceptions or ())):
        if linked is not None:
            _keep_users_frames(linked)
