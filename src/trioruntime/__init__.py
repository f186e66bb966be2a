"""Run a service on Trio so that it starts within a deadline and stops without losing work."""

from ._core.app import App
from ._core.capacity import Capacity
from ._core.component import Component, ComponentOptions
from ._core.errors import (
    ComponentError,
    ComponentFailed,
    ConfigError,
    LifecycleError,
    ServiceError,
    ShutdownError,
    ShutdownStuck,
    StartError,
    StartTimeout,
)
from ._core.jobs import Job, Periodic
from ._core.needs import Need
from ._core.observations import Observation, Observer, Outcome, Stage
from ._core.resource import Resource
from ._core.states import Health, State, Statistics, Status, StopReason, gauge
from ._core.supervision import Backoff, Supervision

__all__ = [
    "App",
    "Backoff",
    "Capacity",
    "Component",
    "ComponentError",
    "ComponentFailed",
    "ComponentOptions",
    "ConfigError",
    "Health",
    "Job",
    "LifecycleError",
    "Need",
    "Observation",
    "Observer",
    "Outcome",
    "Periodic",
    "Resource",
    "ServiceError",
    "ShutdownError",
    "ShutdownStuck",
    "Stage",
    "StartError",
    "StartTimeout",
    "State",
    "Statistics",
    "Status",
    "StopReason",
    "Supervision",
    "gauge",
]
