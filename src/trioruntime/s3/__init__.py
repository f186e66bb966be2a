"""Carrying bodies that are too large for SQS or SNS through S3.

`_payloads` holds the setting. `_pointer` reads and writes the message that stands in for a body,
in the format of AWS's extended clients. `_transfer` uploads and fetches the objects.
"""

from .._messaging.payloads import S3Payloads

__all__ = ["S3Payloads"]
