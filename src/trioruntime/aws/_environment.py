"""The user's AWS settings, as botocore reads them.

Everything here blocks, importing this module included, so only threads use it.
"""

import importlib
import os
import ssl
import threading
import weakref
from dataclasses import replace
from typing import TypeAlias

import botocore
import botocore.exceptions
import botocore.session
import httpx
from botocore.client import BaseClient
from botocore.config import Config
from botocore.model import OperationModel, ServiceModel

from ._botocore_private import (
    default_ca_bundle,
    environment_proxies,
    ruled_endpoint,
    signing_region,
)
from ._credential_providers import CredentialProviders
from ._errors import AwsError, Code
from ._services import ENDPOINT_RULE, Endpoint, Service, ServiceMetadata
from ._transport.common import Transport, tls_context
from ._transport.direct import direct_pool
from ._transport.via_httpx import proxy_pool

# The files from which botocore reads settings and keys: the variable that names each, and its
# path when that variable is not set.
SETTINGS_FILES = (
    ("AWS_CONFIG_FILE", "~/.aws/config"),
    ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ("AWS_CREDENTIAL_FILE", ""),
    ("BOTO_CONFIG", "/etc/boto.cfg"),
    ("BOTO_CONFIG", "~/.boto"),
)

# The protocols that can be called. botocore writes and reads all but the first.
PROTOCOLS = ("json", "query", "ec2", "rest-xml", "rest-json")

# botocore's names for Signature Version 4. S3's model says "s3", and is signed with it too.
SIGNATURE_VERSIONS = ("v4", "s3", "s3v4")

# A service, and the botocore client that writes its requests unless it speaks JSON.
FoundService: TypeAlias = tuple[Service, BaseClient | None]

# The environments that open clients use, by the variables and files that they were made from.
_shared: "weakref.WeakValueDictionary[object, Environment]" = weakref.WeakValueDictionary()
_shared_lock = threading.Lock()


def _forget_shared() -> None:
    """Start afresh after a fork. Another thread of the parent may have held any of the locks."""
    global _shared_lock
    _shared_lock = threading.Lock()
    _shared.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_shared)


def default_environment() -> "Environment":
    """Return the environment for a client that was given no session.

    A botocore session takes several megabytes and a tenth of a second to load. Clients therefore
    share one for as long as the environment variables and the settings files stay the same.
    """
    paths = (os.environ.get(variable, default) for variable, default in SETTINGS_FILES)
    versions = [_file_version(os.path.expanduser(os.path.expandvars(path))) for path in paths]
    key = (_variables(), *versions)
    with _shared_lock:
        environment = _shared.get(key)
        if environment is None:
            environment = _shared[key] = Environment(botocore.session.Session())
        return environment


class Environment:
    """The settings of a botocore session. Any number of threads may use it."""

    def __init__(self, session: botocore.session.Session) -> None:
        self._session = session
        self.providers = CredentialProviders(session)
        # A botocore session is not thread-safe. This lock guards it, and the fields below.
        self._lock = threading.Lock()
        self._services: dict[tuple[str, str | None, str | None], FoundService] = {}
        self._variables = _variables()  # The variables under which `_services` were looked up.
        self._loaded_tls: tuple[object, ssl.SSLContext] | None = None

    def service(self, name: str, region: str | None, endpoint_url: str | None) -> FoundService:
        """Look up the service that boto3 calls *name*. Raise `AwsError` if it can't be used.

        *region* and *endpoint_url* take precedence over the session's settings.
        """
        key = (name, region, endpoint_url)
        with self._lock:
            if (variables := _variables()) != self._variables:
                self._variables = variables
                self._services.clear()
            if key not in self._services:
                self._services[key] = self._look_up(*key)
            return self._services[key]

    def _look_up(self, name: str, region: str | None, endpoint_url: str | None) -> FoundService:
        try:
            model = self._session.get_service_model(name)
            metadata = metadata_of(model)
            client = self._client(name, region, endpoint_url)
            url, signing = ruled_endpoint(client, _typical_operation(model))
        except botocore.exceptions.UnknownServiceError:
            raise AwsError(
                f"botocore knows no service named {name!r}; use boto3's name, such as 'logs'",
                code=Code.UNSUPPORTED_SERVICE,
            ) from None
        except botocore.exceptions.BotoCoreError as error:
            raise _misconfigured(str(error)) from None
        except ValueError:  # Its text is left out, because it can quote a URL with a password.
            raise _misconfigured(
                "botocore refused a value; check AWS_ENDPOINT_URL, AWS_MAX_ATTEMPTS and the profile"
            ) from None
        # botocore has merged `Config(retries=...)`, AWS_MAX_ATTEMPTS and the profile into this.
        retries = getattr(client.meta.config, "retries", None) or {}
        signing_name = signing.get("signingName", metadata.signing_name)
        service = Service(
            name=name,
            metadata=replace(metadata, signing_name=signing_name),
            region=signing.get("signingRegion") or signing_region(client),
            endpoint=_parse_endpoint(url),
            operations=_plain_operations(model),
            token_parameters=_token_parameters(model) if metadata.protocol == "json" else {},
            attempts=retries.get("total_max_attempts"),
        )
        if metadata.protocol == "json":
            return service, None

        from ._botocore_requests import capture_requests

        capture_requests(client)
        return service, client

    def transport(self, endpoint: Endpoint) -> Transport:
        """Return a new connection pool for *endpoint*, through a proxy if one is configured."""
        config = self._session.get_default_client_config()
        proxies = getattr(config, "proxies", None)
        if proxies is None:
            proxies = environment_proxies(str(endpoint.url))
        if address := proxies.get(endpoint.url.scheme):
            # httpx imports httpcore on first use, which would block the event loop.
            importlib.import_module("httpcore")
            return proxy_pool(endpoint, self._proxy(address), self._tls())
        return direct_pool(endpoint, self._tls() if endpoint.tls else None)

    def _client(self, name: str, region: str | None, endpoint_url: str | None) -> BaseClient:
        """Make a botocore client, which resolves the settings and never sends anything.

        The client is unsigned, so making it fetches no credentials.
        """
        region = (
            region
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
            name, region_name=region, endpoint_url=endpoint_url, config=config
        )
        client.close()
        return client

    def _proxy(self, address: str) -> httpx.Proxy:
        url = address if "://" in address else f"http://{address}"
        try:
            proxy = httpx.Proxy(url, ssl_context=self._tls() if url.startswith("https:") else None)
            if proxy.url.scheme in ("http", "https") and 0 < (proxy.url.port or 80) < 2**16:
                return proxy
        except (httpx.InvalidURL, ValueError):
            pass  # The error below replaces these, whose text can quote the proxy's password.
        raise _misconfigured("the proxy (HTTPS_PROXY or HTTP_PROXY) must be an http or https URL")

    def _tls(self) -> ssl.SSLContext:
        """Return the TLS context. The CA bundle is loaded again only if it has changed."""
        with self._lock:
            bundle = str(
                self._session.get_config_variable("ca_bundle")
                or os.environ.get("REQUESTS_CA_BUNDLE")
                or default_ca_bundle()
                or ""
            )
            version = (bundle, _file_version(bundle))
            if self._loaded_tls is None or self._loaded_tls[0] != version:
                self._loaded_tls = (version, _load_bundle(bundle))
            return self._loaded_tls[1]


def _load_bundle(bundle: str) -> ssl.SSLContext:
    """Trust the file or directory *bundle*, or the system's certificates if it is empty."""
    try:
        if os.path.isdir(bundle):
            return tls_context(capath=bundle)
        return tls_context(cafile=bundle or None)
    except OSError as error:
        raise _misconfigured(
            f"the CA bundle {bundle!r} can't be loaded ({error.strerror}); check AWS_CA_BUNDLE"
        ) from None


def _variables() -> frozenset[tuple[str, str | None]]:
    # Another thread may delete a variable meanwhile, for which `items` would raise `KeyError`.
    return frozenset((name, os.environ.get(name)) for name in os.environ)


def _file_version(path: str) -> tuple[int, ...] | None:
    """Return a value that changes when the file at *path* is written or replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def metadata_of(model: ServiceModel) -> ServiceMetadata:
    protocol = model.resolved_protocol
    signature = model.metadata.get("signatureVersion")
    if protocol not in PROTOCOLS or (protocol != "json" and signature not in SIGNATURE_VERSIONS):
        raise AwsError(
            f"{model.service_name} speaks {protocol} with {signature} signatures, which AwsClient "
            "does not; use aiobotocore or boto3 for it",
            code=Code.UNSUPPORTED_SERVICE,
        )
    if protocol != "json":
        return ServiceMetadata(signing_name=model.signing_name, protocol=protocol)
    return ServiceMetadata(
        signing_name=model.signing_name,
        target_prefix=model.metadata["targetPrefix"],
        json_version=model.metadata["jsonVersion"],
        query_compatible=model.is_query_compatible,
    )


def _plain_operations(model: ServiceModel) -> frozenset[str]:
    """Return the operations' names, without those that stream or have a host of their own."""
    operations = map(model.operation_model, model.operation_names)
    return frozenset(
        op.name for op in operations if not (op.has_event_stream_output or op.endpoint)
    )


def _token_parameters(model: ServiceModel) -> dict[str, tuple[str, ...]]:
    """Return the names of the idempotency tokens, for each operation that has any."""
    operations = map(model.operation_model, model.operation_names)
    return {op.name: tuple(op.idempotent_members) for op in operations if op.idempotent_members}


def _typical_operation(model: ServiceModel) -> OperationModel:
    """Return an operation that passes nothing of its own to the endpoint rules, if there is one."""
    operations = map(model.operation_model, model.operation_names)
    return min(operations, key=lambda operation: len(operation.static_context_parameters))


def _parse_endpoint(url: str) -> Endpoint:
    try:
        return Endpoint.parse(url)
    except ValueError:
        raise _misconfigured(f"the endpoint (AWS_ENDPOINT_URL) must be {ENDPOINT_RULE}") from None


def _misconfigured(problem: str) -> AwsError:
    return AwsError(problem, code=Code.BAD_CONFIGURATION)
