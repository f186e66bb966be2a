"""The user's AWS settings, as botocore reads them.

Everything here blocks, importing this module included, so only threads use it.
"""

import functools
import importlib
import os
import ssl

import botocore
import botocore.exceptions
import botocore.session
import httpx
from botocore.client import BaseClient
from botocore.config import Config
from botocore.httpsession import get_cert_path
from botocore.model import ServiceModel
from botocore.utils import get_environ_proxies

from ._direct import direct_pool
from ._errors import AwsError, Code
from ._http import Transport
from ._httpx import proxy_pool
from ._providers import Providers
from ._services import ENDPOINT_RULE, Dialect, Endpoint, Service


class Environment:
    """What a botocore session says, where *region* and *endpoint_url* don't say otherwise."""

    def __init__(
        self, session: botocore.session.Session | None, region: str | None, endpoint_url: str | None
    ) -> None:
        self._session = session or botocore.session.Session()
        self._region = region
        self._endpoint_url = endpoint_url
        self.providers = Providers(self._session)

    def service(self, name: str) -> Service:
        try:
            model = self._session.get_service_model(name)
            dialect = dialect_of(model)
            client = self._client(name)
            attempts = self._session.get_config_variable("max_attempts")
        except botocore.exceptions.UnknownServiceError:
            raise AwsError(
                f"botocore knows no service named {name!r}; use boto3's name, such as 'logs'",
                code=Code.UNSUPPORTED_SERVICE,
            ) from None
        except botocore.exceptions.BotoCoreError as error:
            raise _misconfigured(str(error)) from None
        except ValueError:  # Its text can quote a URL, and so a password.
            raise _misconfigured(
                "botocore refused a value; check AWS_ENDPOINT_URL, AWS_MAX_ATTEMPTS and the profile"
            ) from None
        return Service(
            name=name,
            dialect=dialect,
            # Only the signer knows where a global service, such as Organizations, signs.
            region=client._request_signer.region_name,  # type: ignore[attr-defined]
            endpoint=_endpoint_of(client),
            operations=_plain_operations(model),
            attempts=attempts,
        )

    def transport(self, endpoint: Endpoint) -> Transport:
        config = self._session.get_default_client_config()
        proxies = getattr(config, "proxies", None)
        if proxies is None:
            proxies = get_environ_proxies(str(endpoint.url))
        if address := proxies.get(endpoint.url.scheme):
            importlib.import_module("httpcore")  # Else httpx would, on the event loop.
            return proxy_pool(endpoint, self._proxy(address), self._tls)
        return direct_pool(endpoint, self._tls if endpoint.tls else None)

    def _client(self, name: str) -> BaseClient:
        """Make a client only to see what it resolves. Being unsigned, it fetches no credentials."""
        region = (
            self._region
            or self._session.instance_variables().get("region")
            or os.environ.get("AWS_REGION")  # botocore ignores this one, which ECS and EKS set.
            or getattr(self._session.get_default_client_config(), "region_name", None)
            or self._session.get_config_variable("region")
        )
        if not region:
            raise AwsError(
                "no region is set; set AWS_REGION, or pass region= to AwsClient",
                code=Code.NO_REGION,
            )
        config = Config(signature_version=botocore.UNSIGNED)
        client = self._session.create_client(
            name, region_name=region, endpoint_url=self._endpoint_url, config=config
        )
        client.close()
        return client

    def _proxy(self, address: str) -> httpx.Proxy:
        url = address if "://" in address else f"http://{address}"
        try:
            proxy = httpx.Proxy(url, ssl_context=self._tls if url.startswith("https:") else None)
            if proxy.url.scheme in ("http", "https") and 0 < (proxy.url.port or 80) < 2**16:
                return proxy
        except (httpx.InvalidURL, ValueError):
            pass  # Their text can quote the password.
        raise _misconfigured("the proxy (HTTPS_PROXY or HTTP_PROXY) must be an http or https URL")

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        bundle = str(
            self._session.get_config_variable("ca_bundle")
            or os.environ.get("REQUESTS_CA_BUNDLE")
            or get_cert_path(True)
        )
        try:
            if os.path.isdir(bundle):
                return ssl.create_default_context(capath=bundle)
            return ssl.create_default_context(cafile=bundle)
        except OSError as error:
            raise _misconfigured(
                f"the CA bundle {bundle!r} can't be loaded ({error.strerror}); check AWS_CA_BUNDLE"
            ) from None


def dialect_of(model: ServiceModel) -> Dialect:
    if model.resolved_protocol != "json":
        raise AwsError(
            f"{model.service_name} speaks {model.resolved_protocol}, and AwsClient only AWS's "
            "JSON protocol; use aiobotocore or boto3 for it",
            code=Code.UNSUPPORTED_SERVICE,
        )
    return Dialect(
        signing_name=model.signing_name,
        target_prefix=model.metadata["targetPrefix"],
        json_version=model.metadata["jsonVersion"],
        query_compatible=model.is_query_compatible,
    )


def _plain_operations(model: ServiceModel) -> frozenset[str]:
    """Leave out the few operations that stream, or that have a host of their own."""
    operations = map(model.operation_model, model.operation_names)
    return frozenset(
        op.name for op in operations if not (op.has_event_stream_output or op.endpoint)
    )


def _endpoint_of(client: BaseClient) -> Endpoint:
    try:
        return Endpoint.parse(client.meta.endpoint_url)
    except ValueError:
        raise _misconfigured(f"the endpoint (AWS_ENDPOINT_URL) must be {ENDPOINT_RULE}") from None


def _misconfigured(problem: str) -> AwsError:
    return AwsError(problem, code=Code.BAD_CONFIGURATION)
