"""A small, fast client for AWS's services.

A call passes through these modules, in this order:

1. `_client` sets the deadline and retries.
2. `_service_client` makes one attempt, with keys from `_credentials`.
3. A codec encodes and signs the request. For a service that speaks JSON it is `_wire_format`,
   with `_signing`. For any other it is `_botocore_codec`, with `_botocore_requests` and `_s3`.
4. `_transport` sends the request and reads the reply.
5. The codec decodes the reply, or turns it into an `AwsError`.

The first call to a service also runs `_environment` in a thread, to read botocore's settings.

A service that botocore knows can be called with no change here. To call one under `LocalAws`
too, add it to `LOCAL_SERVICES` in `_services`, and serve it in `trioruntime.local`.
"""

from ._client import AwsClient
from ._component import AwsComponent
from ._errors import AwsError

__all__ = ["AwsClient", "AwsComponent", "AwsError"]
