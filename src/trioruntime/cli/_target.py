"""Loads the component that the `MODULE:APP` argument of `trioruntime run` names."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from .. import Component, ConfigError, State
from .._core.component import is_initialized
from .._core.extras import set_up_django
from ..lowlevel import blank_secrets
from ._exit import SetupError
from ._logs import escape

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))

# A frame whose file name begins with one of these belongs to this package or to Python's import
# system. It is left out of the traceback of an error in the user's code.
INTERNAL_FILE_PREFIXES = (PACKAGE_DIRECTORY + os.sep, importlib.__file__, "<frozen")


def load(target: str) -> Component:
    """Return the component that *target* names or makes. Raises `SetupError` if there is none."""
    module_name, _, name = target.partition(":")
    parts = module_name.split(".")
    if not all(parts) or "/" in module_name or not name.isidentifier():
        raise SetupError(f"the target must be MODULE:APP, such as service:app; got {target!r}")
    sys.path.insert(0, os.getcwd())
    with reporting_user_errors("setting up Django"):
        set_up_django()
    with reporting_user_errors(f"importing {module_name}"):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            # The missing module may be the target or one of its parent packages. Otherwise it is
            # one that the user's code imports, and the traceback must show where.
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise _missing_module_error(module_name) from None
    if not hasattr(module, name):
        raise SetupError(f"module {module_name!r} has no attribute {name!r}")
    found = getattr(module, name)
    if not isinstance(found, Component):
        found = _call_factory(target, found)
    if not is_initialized(found):
        raise SetupError(f"{target}: {type(found).__name__} must call super().__init__()")
    if found.app is not None:
        raise SetupError(f"{target} is a member of {found.app.name}; run that instead")
    if found.state is not State.NEW:
        raise SetupError(f"{target} has already run; guard trio.run with __name__ == '__main__'")
    return found


def _missing_module_error(name: str) -> SetupError:
    hint = "; leave out the .py" if name.endswith(".py") else ""
    return SetupError(f"there is no module {name!r} in {os.getcwd()} or on Python's path{hint}")


def _call_factory(target: str, factory: object) -> Component:
    if not callable(factory):
        raise SetupError(f"{target} is of type {type(factory).__name__}, not an App or a component")
    if inspect.iscoroutinefunction(factory):
        raise SetupError(f"{target} is async; make it a plain function that returns an App")
    try:
        inspect.signature(factory).bind()
    except (TypeError, ValueError):
        raise SetupError(f"{target} is not a component, nor a factory without arguments") from None
    with reporting_user_errors(f"calling {target}"):
        made = factory()
    if not isinstance(made, Component):
        raise SetupError(f"{target} returned {type(made).__name__}, not an App or a component")
    return made


@contextmanager
def reporting_user_errors(doing: str) -> Iterator[None]:
    """Turn an error from the user's code into a `SetupError` that shows only the user's frames."""
    try:
        yield
    except SetupError:
        raise
    except ConfigError as error:
        raise SetupError(escape(blank_secrets(str(error)))) from None
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        _remove_internal_frames(report)
        text = f"{doing} failed:\n{''.join(report.format()).rstrip()}"
        raise SetupError(escape(blank_secrets(text))) from None


def _remove_internal_frames(report: traceback.TracebackException) -> None:
    """Remove the internal frames from *report*, and from the errors that it is chained to."""
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith(INTERNAL_FILE_PREFIXES)
    ]
    for linked in (report.__cause__, report.__context__, *(report.exceptions or ())):
        if linked is not None:
            _remove_internal_frames(linked)
