"""A small, fast client for the AWS services that speak JSON."""

from ._client import AwsClient
from ._component import AwsComponent
from ._errors import AwsError

__all__ = ["AwsClient", "AwsComponent", "AwsError"]
