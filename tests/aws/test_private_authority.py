"""A private authority that botocore trusts, and that Python 3.13's default context refuses."""

import ssl
import sys
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization


@pytest.fixture
def authority():
    """An authority whose certificate has no key usage, as `openssl req -x509` makes it."""
    key_pem = trustme.CA().private_key_pem.bytes()
    key = serialization.load_pem_private_key(key_pem, None)
    name = x509.Name.from_rfc4514_string("CN=Private authority")
    now, day = datetime.now(UTC), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    return trustme.CA.from_pem(certificate.public_bytes(serialization.Encoding.PEM), key_pem)


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    """Give an older Python the default of 3.13."""
    create = ssl.create_default_context

    def create_strict(*args, **kwargs):
        context = create(*args, **kwargs)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    if sys.version_info < (3, 13):
        monkeypatch.setattr(ssl, "create_default_context", create_strict)


@pytest.mark.parametrize("peer", ["pool over TLS", "httpx through a proxy"], indirect=True)
async def test_an_authority_without_key_usage_is_trusted(peer, once):
    await once.call("sqs", "ListQueues")
    assert len(peer.requests) == 1
