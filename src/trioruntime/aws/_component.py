"""What the components that talk to AWS have in common."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Unpack

from .._core.component import Component, ComponentOptions
from .._core.settings import Settings
from ._client import AwsClient


class AwsComponent(Component):
    """A component that borrows the client *aws*, or else makes and owns one.

    Its health doesn't count towards its App's unless it is given `readiness=True`, so that a
    fault at AWS doesn't take an API out of service.
    """

    default_readiness = False

    def __init__(
        self, *, aws: AwsClient | None = None, **options: Unpack[ComponentOptions]
    ) -> None:
        super().__init__(**options)
        if aws is not None:
            Settings.of(self).instance("aws", aws, AwsClient)
        self._borrowed_client = aws

    def open_client(self, *, region: str | None = None) -> AbstractAsyncContextManager[AwsClient]:
        """Give the client, for use in `open`. One made here, for *region*, closes on exit."""
        if self._borrowed_client is None:
            return AwsClient(region=region)
        return nullcontext(self._borrowed_client)
