"""The SNS service."""
