"""A small, fast client for the AWS services that speak JSON."""

from ._client import AwsClient
from ._errors import AwsError, Fault

__all__ = ["AwsClient", "AwsError", "Fault"]
