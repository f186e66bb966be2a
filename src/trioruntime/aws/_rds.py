"""The token with which an IAM identity logs in to an RDS database.

botocore's signer is not used, because at level DEBUG it logs all the parts of the token.
"""

import hmac
import re
import time
from hashlib import sha256
from urllib.parse import quote, urlencode

from ._client import AwsClient
from ._signing import ALGORITHM, signing_key

# The seconds for which RDS accepts a token.
TOKEN_LIFETIME = 900

REGION_IN_HOST = re.compile(r"\.([a-z]{2}(?:-[a-z]+)+-\d+)\.rds\.amazonaws\.com$")


async def auth_token(aws: AwsClient, host: str, port: int, user: str) -> str:
    """Sign a token, for the region in *host* or else the client's. Nothing is sent to RDS."""
    if found := REGION_IN_HOST.search(host):
        aws = aws.with_options(region=found[1])
    client = await aws._prepared("rds")
    keys = await client.credentials.keys()
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{stamp[:8]}/{client.service.region}/rds-db/aws4_request"
    parameters = {
        "Action": "connect",
        "DBUser": user,
        "X-Amz-Algorithm": ALGORITHM,
        "X-Amz-Credential": f"{keys.access_key}/{scope}",
        "X-Amz-Date": stamp,
        "X-Amz-Expires": str(TOKEN_LIFETIME),
        "X-Amz-SignedHeaders": "host",
    }
    if keys.token:
        parameters["X-Amz-Security-Token"] = keys.token
    sorted_query = urlencode(sorted(parameters.items()), quote_via=quote)
    request = f"GET\n/\n{sorted_query}\nhost:{host.lower()}:{port}\n\nhost\n{sha256().hexdigest()}"
    signed = f"{ALGORITHM}\n{stamp}\n{scope}\n{sha256(request.encode()).hexdigest()}"
    signature = hmac.digest(signing_key(keys, scope), signed.encode(), "sha256")
    parameters["X-Amz-Signature"] = signature.hex()
    return f"{host}:{port}/?{urlencode(parameters, quote_via=quote)}"
