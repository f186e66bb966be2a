"""The SQS service."""
