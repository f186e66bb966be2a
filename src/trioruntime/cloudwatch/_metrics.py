"""CloudWatch metrics: the user's own, the components' gauges, and the runtime's stages."""

import re
import time
from collections.abc import Iterator, Mapping
from typing import Unpack

import trio

from .. import Need, Observation, Stage, Statistics
from ..aws import AwsClient
from ..lowlevel import GaugeReader, RepeatedFault, Validator, get_logger
from ._base import BufferedComponent, ShippingOptions, check_settings
from ._metric_buffer import Datum, MetricBuffer
from ._series import MAX_DIMENSION_VALUE_LENGTH, Series, series_of

logger = get_logger("trioruntime")

# The namespaces that CloudWatch accepts. Those that begin with "AWS/" are reserved.
NAMESPACE = re.compile(r"(?!:|AWS/| *$)[ -~]{1,255}")

# CloudWatch refuses a value that is further from zero than this.
MAX_VALUE = 2.0**360

# The stages that have no duration. The set also serves for a stage that is a plain `str`.
UNTIMED_STAGES = frozenset(stage for stage in Stage if not stage.timed)

# The seconds between two samples of the gauges.
GAUGE_INTERVAL = 10


class CloudWatchMetrics(BufferedComponent[Datum]):
    """Gathers samples by the minute, as values with counts, and sends them to *namespace*.

    `ShippingOptions` describes the *options*. An event is a sample.
    It samples the gauges that the components of its App declare, every 10 seconds.

    Args:
        aws: A client to borrow. Without one, it makes and closes its own.
        flush_interval: The seconds between flushes. A full batch goes sooner.
        max_series: How many series the buffer holds. Samples of any more are dropped and counted.
    """

    default_name = "metrics"
    backend = "cloudwatch_metrics"
    _buffer: MetricBuffer

    def __init__(
        self,
        namespace: str,
        *,
        aws: AwsClient | None = None,
        flush_interval: float = 60,
        max_series: int = 5000,
        **options: Unpack[ShippingOptions],
    ) -> None:
        super().__init__(aws=aws, flush_interval=flush_interval, **options)
        validator = Validator(self)
        rule = "1 to 255 printable ASCII characters, not beginning with ':' or 'AWS/'"
        self._namespace = validator.matching("namespace", namespace, NAMESPACE, rule)
        self._buffer = MetricBuffer(validator.whole("max_series", max_series, 1))

    async def work(self, stopping: trio.Event) -> None:
        reader, refusals = GaugeReader(self), RepeatedFault(logger)
        while not stopping.is_set():
            for gauge, values in reader.read().items():
                # Every component has the fields of `Statistics` itself, and each series is billed.
                if hasattr(Statistics, gauge.name):
                    continue
                name, unit = gauge.name.title().replace("_", ""), (gauge.unit or "count").title()
                for owner, value in values.items():
                    try:
                        self.record(name, value, unit=unit, dimensions={"component": _ascii(owner)})
                    except ValueError as error:
                        refusals.error("%s cannot send a gauge: %s", self.name, error)
            with trio.move_on_after(GAUGE_INTERVAL):
                await stopping.wait()

    def record(
        self,
        name: str,
        value: float,
        *,
        unit: str | None = None,
        dimensions: Mapping[str, str] | None = None,
    ) -> None:
        """Buffer one sample, from any thread and also before the start. It never waits for I/O.

        Raises:
            ValueError: CloudWatch would refuse this sample, and every other in its batch.
        """
        series = series_of(name, unit, tuple(dimensions.items()) if dimensions else ())
        if not -MAX_VALUE <= value <= MAX_VALUE:
            raise ValueError(f"{name}: a value must be finite and within 2**360, got {value!r}")
        self._add(series, float(value))

    def observer(self, observation: Observation) -> None:
        """Record the runtime's own stages: `App(..., observers=[metrics.observer])`."""
        # Flushes of metrics are not recorded, or each flush would leave a new sample to flush.
        # Stages that end after the close are ignored, so that they do not count as dropped.
        if observation.backend == self.backend or self._buffer.closed:
            return
        dimensions = (
            ("component", _ascii(observation.component)),
            ("backend", observation.backend),
            ("stage", observation.stage),
            ("outcome", observation.outcome),
        )
        self._add_stage(observation, dimensions)
        if observation.route:
            # CloudWatch cannot add up across a dimension, so a request is in both series.
            route = observation.route.encode("unicode_escape").decode()[:MAX_DIMENSION_VALUE_LENGTH]
            self._add_stage(observation, (*dimensions, ("route", route)))

    def _add_stage(self, observation: Observation, dimensions: tuple[tuple[str, str], ...]) -> None:
        self._add(series_of("Events", "Count", dimensions), observation.count)
        if observation.stage not in UNTIMED_STAGES:
            # Two significant digits are enough for a percentile. Rounding to them lets similar
            # durations share one value in the buffer.
            seconds = float(f"{observation.seconds:.2g}")
            self._add(series_of("Duration", "Seconds", dimensions), seconds)

    def _add(self, series: Series, value: float) -> None:
        minute = int(time.time()) // 60 * 60
        batch_is_full = self._buffer.add(series, minute, value)
        if batch_is_full and self._flusher:
            self._flusher.wake()

    def describe_needs(self) -> Iterator[Need]:
        yield Need(
            "namespace",
            self._namespace,
            writes=True,
            actions=["cloudwatch:PutMetricData"],
            resource="*",
            condition={
                "StringEquals": {"cloudwatch:namespace": self._namespace.replace("$", "${$}")}
            },
        )

    async def _prepare(self, aws: AwsClient) -> None:
        await check_settings(aws, "cloudwatch")

    async def _put(self, aws: AwsClient, items: list[Datum]) -> int:
        data = [datum.to_wire() for datum in items]
        await aws.call("cloudwatch", "PutMetricData", Namespace=self._namespace, MetricData=data)
        return 0  # PutMetricData accepts or refuses a batch as a whole.


def _ascii(name: str) -> str:
    """Return a component's *name*, which may hold any character, as the value of a dimension."""
    return name.encode("ascii", "backslashreplace").decode()
