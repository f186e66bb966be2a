"""The form in which a user's key is stored. It is a stored format, and must never change."""

import hashlib
import re

DIGEST_PREFIX = "sha256:"

# PostgreSQL refuses a NUL, and an index entry of more than about 2,700 bytes. Neither database
# takes a lone surrogate. A key of up to 200 printable ASCII characters is safe as it is.
PLAIN_KEY = re.compile(r"[ -~]{1,200}")


def storable(key: str) -> str:
    """Return *key* itself, or its digest if it is long or odd. Different keys stay different."""
    # A key that looks like a digest is hashed too, or it could equal the digest of another key.
    if PLAIN_KEY.fullmatch(key) and not key.startswith(DIGEST_PREFIX):
        return key
    return DIGEST_PREFIX + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
