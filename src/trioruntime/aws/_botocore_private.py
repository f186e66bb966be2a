"""Every use of a name that botocore or boto3 does not document.

Users pin boto3 themselves, so this package sets no upper bound on it, and any of these names may
go away. Each function therefore has a fallback. tests/aws/test_private_dependencies.py fails when
a name goes, and also tests each fallback.

botocore is imported inside the functions, because the event loop imports this module.
"""

from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from botocore.client import BaseClient
    from botocore.credentials import Credentials
    from botocore.model import OperationModel


def botocore_session_of(session: Any) -> Any:
    """Return the botocore session inside a boto3 *session*. Anything else is returned as it is."""
    if hasattr(session, "_session"):
        return session._session
    if hasattr(session, "resource"):
        # This is a boto3 session that keeps botocore's under another name.
        for value in getattr(session, "__dict__", {}).values():
            if hasattr(value, "create_client"):
                return value
    return session


def signing_region(client: "BaseClient") -> str:
    """Return the region for which requests to *client*'s service are signed.

    Only the signer knows this for a global service, such as Organizations. The fallback is the
    client's own region, which is right for every regional service.
    """
    try:
        region: str = client._request_signer.region_name  # type: ignore[attr-defined]
    except AttributeError:
        return client.meta.region_name
    return region


def ruled_endpoint(client: "BaseClient", operation: "OperationModel") -> tuple[str, dict[str, str]]:
    """Return the URL that the endpoint rules give for *operation*, and how they say to sign.

    The second value may hold "signingRegion" and "signingName". The fallback is the URL from
    botocore's older resolver, which is the same for SQS, Logs and most other services.
    """
    from botocore.exceptions import EndpointProviderError

    try:
        rules = client._ruleset_resolver  # type: ignore[attr-defined]
        endpoint = rules.construct_endpoint(operation, {}, {})
        url, schemes = endpoint.url, endpoint.properties.get("authSchemes", [])
    except (AttributeError, TypeError, EndpointProviderError):
        # The rules also refuse a configured endpoint together with the FIPS or dual-stack
        # setting. The client's URL is then the configured one, which takes precedence.
        return client.meta.endpoint_url, {}
    return url, next((scheme for scheme in schemes if scheme["name"] == "sigv4"), {})


def invalidate_credentials(credentials: "Credentials", access_key: str) -> None:
    """Make botocore renew *credentials* on their next use, if they still hold *access_key*.

    The fallback, which older releases such as 1.43 need, is to do nothing. botocore then renews
    them when their stated expiry is near.
    """
    import botocore.credentials

    invalidate = getattr(botocore.credentials, "invalidate_rejected_credentials", None)
    if invalidate is not None:
        invalidate(credentials, "ExpiredToken", None, access_key)


def put_checksum_in_header(context: dict[str, Any], **_: object) -> None:
    """Handle "before-call", so that an upload's checksum goes in a header.

    Over TLS, botocore would put it in a trailer and leave the body unsigned. If this has no
    effect, `write_request` refuses the upload.
    """
    algorithm = context.get("checksum", {}).get("request_algorithm")
    if isinstance(algorithm, dict):
        algorithm["in"] = "header"


def default_ca_bundle() -> str | None:
    """Return the path of the CA bundle that botocore trusts by default.

    The fallback is `None`, for which the caller uses the operating system's certificates.
    """
    try:
        from botocore.httpsession import get_cert_path
    except ImportError:
        return None
    return str(get_cert_path(True))


def environment_proxies(url: str) -> dict[str, str]:
    """Return the environment's proxies by URL scheme, or none if `NO_PROXY` covers *url*.

    The fallback asks the standard library, as botocore itself does.
    """
    try:
        from botocore.utils import get_environ_proxies
    except ImportError:
        from urllib.request import getproxies, proxy_bypass

        if proxy_bypass(urlsplit(url).netloc):
            return {}
        return getproxies()
    return dict(get_environ_proxies(url))
