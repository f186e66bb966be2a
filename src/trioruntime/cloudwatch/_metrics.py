"""CloudWatch metrics: the user's own, and the runtime's stages."""

import re
import time
from collections.abc import Iterable, Mapping
from typing import Unpack

from .._core.component import ComponentOptions
from .._core.observations import UNTIMED, Observation
from ..aws import AwsClient
from ._metric_buffer import Datum, MetricBuffer
from ._series import Series, series_of
from ._shipper import Shipper
from ._shutdown import ShutdownObserver, ShutdownPolicy

NAMESPACE = re.compile(r"(?!:|AWS/| *$)[ -~]{1,255}")
LARGEST = 2.0**360


class CloudWatchMetrics(Shipper[Datum]):
    """Gathers samples by the minute, as values with counts, and sends them to *namespace*.

    It closes as `CloudWatchLogs` does, and takes the same options for that. An event is a sample.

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
        shutdown_flush_timeout: float = 5,
        shutdown_policy: ShutdownPolicy | str = ShutdownPolicy.WARN_AND_CONTINUE,
        shutdown_observers: Iterable[ShutdownObserver] = (),
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(
            aws=aws,
            flush_interval=flush_interval,
            shutdown_flush_timeout=shutdown_flush_timeout,
            shutdown_policy=shutdown_policy,
            shutdown_observers=shutdown_observers,
            **options,
        )
        allowed = "1 to 255 printable ASCII characters, not beginning with ':' or 'AWS/'"
        self._namespace = self._settings.matching("namespace", namespace, NAMESPACE, allowed)
        self._buffer = MetricBuffer(self._settings.whole("max_series", max_series, 1))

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
        if not -LARGEST <= value <= LARGEST:
            raise ValueError(f"{name}: a value must be finite and within 2**360, got {value!r}")
        self._add(series, float(value))

    def observer(self, observation: Observation) -> None:
        """Record the runtime's own stages: `App(..., observers=[metrics.observer])`."""
        # Its own flushes would leave something to flush for ever.
        if observation.backend == self.backend or self._buffer.closed:
            return
        tags = (
            ("component", observation.component.encode("ascii", "backslashreplace").decode()),
            ("backend", observation.backend),
            ("stage", observation.stage),
            ("outcome", observation.outcome),
        )
        self._add(series_of("Events", "Count", tags), observation.count)
        if observation.stage not in UNTIMED:
            # Two digits are enough for a percentile, and let equal durations share a value.
            self._add(series_of("Duration", "Seconds", tags), float(f"{observation.seconds:.2g}"))

    def _add(self, series: Series, value: float) -> None:
        if self._buffer.add(series, int(time.time()) // 60 * 60, value) and self._courier:
            self._courier.wake()

    async def _put(self, aws: AwsClient, items: list[Datum]) -> int:
        data = [datum.to_wire() for datum in items]
        await aws.call("cloudwatch", "PutMetricData", Namespace=self._namespace, MetricData=data)
        return 0
