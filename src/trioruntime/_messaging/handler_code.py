"""Finds what a handler's code refers to, without running any of it."""

import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeGuard, TypeVar

from .. import Component

T = TypeVar("T")

# The most objects that are looked at for one handler.
MAX_OBJECTS = 10_000

# An attribute of a wrapper that cannot have `__wrapped__`, because it has a signature of its own.
WRAPPED_MARK = "_wrapped_handler"


@dataclass(frozen=True)
class References:
    """The *names* in the user's code that a handler can reach, and the *components* there."""

    names: frozenset[str]
    components: tuple[Component, ...]


def mark_wrapper(wrapper: object, handler: object) -> None:
    setattr(wrapper, WRAPPED_MARK, handler)


def handler_name(handler: object) -> str:
    """Return the name of the user's own function or class, inside any wrappers."""
    handler = _innermost(handler)
    name = handler.__name__ if _is(handler, types.FunctionType) else type(handler).__name__
    return name.strip("<>")


def references_of(handler: object) -> References:
    """Follow globals, closures and attributes from *handler*, but not into installed libraries.

    This misses what is looked up while the handler runs, such as an import inside a function.
    """
    home = _package_of(_innermost(handler))
    names: set[str] = set()
    components: dict[int, Component] = {}
    # Each object comes with the names that the code which refers to it may look up on it.
    pending: deque[tuple[object, tuple[str, ...]]] = deque([(handler, ("__call__",))])
    seen: dict[tuple[int, tuple[str, ...]], object] = {}
    while pending and len(seen) < MAX_OBJECTS:
        found, wanted = pending.popleft()
        if _is(found, types.FunctionType):
            wanted = ()
        if (id(found), wanted) in seen:
            continue
        seen[id(found), wanted] = found
        if _is(found, Component):
            components[id(found)] = found
            continue
        if (inner := _wrapped(found)) is not None:
            pending.append((inner, ("__call__",)))
        own, reached = _look_inside(found, wanted, home)
        names.update(own)
        pending.extend(reached)
    return References(frozenset(names), tuple(components.values()))


def _look_inside(
    found: object, wanted: tuple[str, ...], home: str
) -> tuple[tuple[str, ...], list[tuple[object, tuple[str, ...]]]]:
    """Return the names in the code of *found*, and the objects to which it leads."""
    if _is(found, types.FunctionType):
        if not _is_users(found, home):
            # A wrapper such as `inbox.once` holds the component that made it.
            return (), [(each, ()) for each in _closure(found) if _is(each, Component)]
        names = _names_of(found)
        values = [*_closure(found), *(found.__defaults__ or ())]
        values += (found.__kwdefaults__ or {}).values()
        values += [found.__globals__[name] for name in names if name in found.__globals__]
        return names, [(each, (*names, "__call__")) for each in values]
    if _is(found, functools.partial):
        return (), [(each, _names_of(found)) for each in (*found.args, *found.keywords.values())]
    if _is(found, types.MethodType):
        return (), [(found.__self__, _names_of(found))]
    if not (_is_users(found, home) or _is(found, types.SimpleNamespace)):
        return (), []
    values = list(_attributes(found, wanted))
    reached = [(each, wanted) for each in values]
    if not _is(found, types.ModuleType):
        # A method may use further attributes of the same object.
        reached += [(found, _names_of(each)) for each in values]
    return (), reached


def _is(found: object, kind: type[T]) -> TypeGuard[T]:
    # `isinstance` reads `__class__`, which makes a lazy object such as Django's set itself up.
    return issubclass(type(found), kind)


def _wrapped(found: object) -> object:
    if _is(found, functools.partial):
        return found.func
    if _is(found, types.MethodType):
        return found.__func__
    return next(_attributes(found, (WRAPPED_MARK, "__wrapped__")), None)


def _innermost(found: object) -> object:
    for _ in range(MAX_OBJECTS):
        if (inner := _wrapped(found)) is None:
            break
        found = inner
    return found


def _attributes(found: object, names: Iterable[str]) -> Iterator[object]:
    """Yield those of the attributes that can be read without running code."""
    for name in names:
        with suppress(AttributeError):
            value = inspect.getattr_static(found, name)
            is_slot = type(value) is types.MemberDescriptorType and not _is(found, type)
            yield value.__get__(found) if is_slot else value


def _closure(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        # A cell is empty until its variable is assigned.
        with suppress(ValueError):
            yield cell.cell_contents


def _names_of(found: object) -> tuple[str, ...]:
    function = _innermost(found)
    return _names_in(function.__code__) if _is(function, types.FunctionType) else ()


def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return (*code.co_names, *(name for each in inner for name in _names_in(each)))


def _globals_of(found: object) -> dict[str, object]:
    """Return the variables of the module that is *found*, or that defines it or its class."""
    if type(found) is types.FunctionType:
        return found.__globals__
    if type(found) is not types.ModuleType:
        found = sys.modules.get((found if _is(found, type) else type(found)).__module__)
    return vars(found) if type(found) is types.ModuleType else {}


def _package_of(found: object) -> str:
    return str(_globals_of(found).get("__name__")).partition(".")[0]


def _is_users(found: object, home: str) -> bool:
    """Say whether *found* belongs to the package *home*, or to any that is not installed."""
    package = _package_of(found)
    if package == "trioruntime" or package in sys.stdlib_module_names:
        return False
    return package == home or "-packages" not in str(_globals_of(found).get("__file__"))
