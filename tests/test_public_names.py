import importlib
import pkgutil

import pytest

import trioruntime

# Programs are written against these. A name may be added, but never removed.
PUBLIC = {
    "trioruntime": """
        App Backoff Component ComponentError ComponentFailed ComponentOptions ConfigError
        Health Job LifecycleError Observation Observer Outcome Periodic Resource
        ServiceError ShutdownError ShutdownStuck Stage StartError StartTimeout State
        Statistics Status StopReason Supervision
    """,
    "trioruntime.aws": """
        AwsClient AwsComponent AwsError
    """,
    "trioruntime.bridge": """
        AsyncioBridge running_in_asyncio
    """,
    "trioruntime.cli": """
        main
    """,
    "trioruntime.cloudwatch": """
        CloudWatchLogs CloudWatchMetrics ShippingStatistics ShutdownFlushTimeout
        ShutdownObservation ShutdownOutcome ShutdownPolicy
    """,
    "trioruntime.db": """
        BlockingDatabase CommitUnknown Database DatabaseStatistics DatabaseUnavailable
        Databases Session Transaction TransactionConflict TransactionError
    """,
    "trioruntime.http": """
        CancelOnDisconnect HealthRoutes HttpServer client_disconnected error_handlers
        install_error_handlers
    """,
    "trioruntime.local": """
        Call Fault LocalAws LocalMessage LocalQueue LogEvent MetricDatum QueueStatistics
        WaitTimeout
    """,
    "trioruntime.sqs": """
        Action BatchConsumer Consumer ConsumerStatistics DeadLetter DecodeError EventBridge
        InvalidMessage Message OnInterrupt OnLeaseLost Outgoing PublishError Publisher
        Router S3Event S3Record Sns Verdict
    """,
    "trioruntime.telemetry": """
        LogContext OpenTelemetryMetrics PrometheusMetrics trace_messages
    """,
    "trioruntime.testing": """
        Observations message
    """,
}


@pytest.mark.parametrize("package", PUBLIC)
def test_a_package_exports_exactly_its_public_names(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == PUBLIC[package].split()
    assert all(hasattr(module, name) for name in module.__all__)


def test_every_package_is_pinned():
    found = pkgutil.iter_modules(trioruntime.__path__, "trioruntime.")
    assert {"trioruntime", *(each.name for each in found if "._" not in each.name)} == set(PUBLIC)
