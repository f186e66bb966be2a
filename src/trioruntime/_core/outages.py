"""Lets an error say which component was unavailable, so that a consumer can wait for that one."""

import weakref
from collections.abc import Iterable

from .component import Component
from .errors import ServiceError

# The error does not hold the component itself, because it could then not be copied or pickled.
_unavailable: "weakref.WeakKeyDictionary[ServiceError, Component]" = weakref.WeakKeyDictionary()


def record_outage(error: ServiceError, component: Component) -> None:
    """Record that *error* means an outage of *component*, unless it has named another already."""
    _unavailable.setdefault(error, component)


def unavailable_component(errors: Iterable[BaseException]) -> Component | None:
    """Return the component of the first of *errors* that means an outage, if one does."""
    for error in errors:
        if isinstance(error, ServiceError) and error in _unavailable:
            return _unavailable[error]
    return None
