"""What the components that talk to AWS have in common."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Unpack

from .. import Component, ComponentOptions
from ..lowlevel import Validator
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
            Validator(self).instance("aws", aws, AwsClient)
        self._borrowed_client = aws

    @property
    def _client_region(self) -> str | None:
        """The region that the program gave the borrowed client, if any."""
        return None if self._borrowed_client is None else self._borrowed_client._given_region

    def open_client(self, *, region: str | None = None) -> AbstractAsyncContextManager[AwsClient]:
        """Return a context manager that yields the client, for use in `open`.

        A borrowed client is left open. Otherwise one is made for *region*, and closed on exit.
        """
        if self._borrowed_client is None:
            return AwsClient(region=region)
        return nullcontext(self._borrowed_client)
