"""The integration for Sentry. It imports Sentry's SDK only once it is used."""

from typing import TYPE_CHECKING, Any

from .._core.extras import needing_extra

if TYPE_CHECKING:
    from sentry_sdk.integrations import Integration
else:
    Integration = object


class SentryIntegration(Integration):
    """Reports to Sentry, once it is in `sentry_sdk.init(integrations=[SentryIntegration()])`.

    Each call of a handler and each HTTP request has a scope of its own. Each failure of a message,
    a request or a component is one event, with the tag `component`. A message's also has `queue`
    and `message_id`, and a batch's lists its IDs in the context `trioruntime`. A handler that the
    stop cancels has not failed. A message that becomes a dead letter with no error, as by `reject`,
    is an event too.

    No event of such a scope has local variables, a request's body, a query's parameters or a
    Celery task's arguments. An error's text, a breadcrumb or an extra that quotes a message's body
    is withheld. An event without an error has no stack. The tags and contexts that you set are sent
    as they are.

    The stop waits for the events to be sent, for up to Sentry's `shutdown_timeout`, and never
    past the grace period.

    Raises:
        ConfigError: The extra `sentry` is not installed.
    """

    identifier = "trioruntime"

    def __init__(self) -> None:
        with needing_extra("sentry", "SentryIntegration"):
            from sentry_sdk import integrations
        integrations.Integration.register(SentryIntegration)

    @staticmethod
    def setup_once() -> None:
        """Install the runtime's hook. Sentry calls this once in a process."""
        from ._sentry_reporter import install

        install(SentryIntegration.identifier)

    def setup_once_with_options(self, options: dict[str, Any] | None = None) -> None:
        """Do nothing. Sentry calls this on every integration."""
