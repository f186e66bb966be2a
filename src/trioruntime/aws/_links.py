"""What a client and its views share: a link to each service, set up on first use."""

import ssl
import threading
from typing import TYPE_CHECKING

import httpx

from ._direct import direct_pool
from ._errand import Errand
from ._errors import AwsError, Code
from ._http import Transport
from ._httpx import Injected
from ._keyring import DummyKeyring, RenewingKeyring
from ._link import Link, closed_error
from ._services import DIALECTS, Endpoint, Service
from ._stand_in import StandIn, current_stand_in

if TYPE_CHECKING:
    from botocore.session import Session

    from ._environment import Environment


class Links:
    """Sets up and owns the links. Those in `ready` can be used without waiting."""

    def __init__(
        self,
        region: str | None,
        endpoint_url: str | None,
        session: "Session | None",
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        self.ready: dict[str, Link] = {}
        self.closed = False
        self._region = region
        self._endpoint_url = endpoint_url
        self._session = session
        self._transport = transport
        self._stand_in = current_stand_in.get()
        self._used = False
        self._errands: dict[str, Errand[Link]] = {}
        self._lock = threading.Lock()  # A botocore session is not made for several threads.
        self._account: tuple[Environment, RenewingKeyring] | None = None

    async def set_up(self, name: str) -> Link:
        """Return a link to the service *name*. A setup that fails is tried afresh the next time."""
        if not self._used:
            self._used = True
            self._stand_in = self._stand_in or current_stand_in.get()
        if self._stand_in is not None:
            link = self._link_to_stand_in(name, self._stand_in)
            self._keep(link)
            return link

        errand = self._errands.get(name)
        if errand is None or errand.done:
            errand = Errand(lambda: self._link_to_aws(name), on_success=self._keep)
            self._errands[name] = errand
        link = await errand.wait()
        if self.closed:
            raise closed_error()
        return link

    def close(self) -> None:
        self.closed = True
        while self.ready:
            _, link = self.ready.popitem()
            link.close()

    def _keep(self, link: Link) -> None:
        if not self.closed:  # A link that was never used has nothing to close.
            self.ready[link.service.name] = link

    def _link_to_aws(self, name: str) -> Link:
        """This blocks."""
        from ._environment import Environment

        with self._lock:
            if self._account is None:
                environment = Environment(self._session, self._region, self._endpoint_url)
                self._account = environment, RenewingKeyring(environment.providers.fetch)
            environment, keyring = self._account
            service = environment.service(name)
            if self._transport is None:
                return Link(service, environment.transport(service.endpoint), keyring)
            return Link(service, Injected(service.endpoint, self._transport), keyring)

    def _link_to_stand_in(self, name: str, stand_in: StandIn) -> Link:
        if name not in DIALECTS:
            raise AwsError(
                f"a stand-in for AWS is installed, and it serves only {', '.join(DIALECTS)}",
                code=Code.UNSUPPORTED_SERVICE,
            )
        endpoint = Endpoint.parse(stand_in.endpoint_url)
        service = Service(
            name=name, dialect=DIALECTS[name], region=stand_in.region, endpoint=endpoint
        )
        transport: Transport
        if injected := self._transport or stand_in.transport:
            transport = Injected(endpoint, injected)
        else:
            tls = ssl.create_default_context() if endpoint.tls else None
            transport = direct_pool(endpoint, tls)
        return Link(service, transport, DummyKeyring())
