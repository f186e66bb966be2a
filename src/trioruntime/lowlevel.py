"""Tools for the authors of components. The built-in components are written with these."""

from ._core.completion import record_completion
from ._core.component import current_component
from ._core.context import current_deadline
from ._core.errors import describe_error, flatten_group, split_failure
from ._core.gauges import Gauge, GaugeReader
from ._core.logs import RepeatedFault, get_logger, should_log
from ._core.notifier import Notifier
from ._core.observations import Observe
from ._core.outages import record_outage
from ._core.redaction import blank_secrets
from ._core.threads import call_in_trio
from ._core.unawaited import watched
from ._core.validation import Validator

__all__ = [
    "Gauge",
    "GaugeReader",
    "Notifier",
    "Observe",
    "RepeatedFault",
    "Validator",
    "blank_secrets",
    "call_in_trio",
    "current_component",
    "current_deadline",
    "describe_error",
    "flatten_group",
    "get_logger",
    "record_completion",
    "record_outage",
    "should_log",
    "split_failure",
    "watched",
]
