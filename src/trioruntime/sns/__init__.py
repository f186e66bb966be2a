"""Publishing to SNS. `Outgoing` and the errors are those of `trioruntime.sqs`."""

from ._publisher import TopicPublisher

__all__ = ["TopicPublisher"]
