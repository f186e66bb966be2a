"""What queues, topics, the outbox and worker processes share. Any package may import these modules.

Their public names are exported by `trioruntime.sqs` and `trioruntime.s3`.

- The form of a message is in `wire`, `content`, `json`, `event_ids` and `pointer`.
- A received body becomes a handler's argument through `routes`, `signature`, `envelopes` and
  `decoders`.
- A sent body goes through `publisher`, `destination`, `outgoing`, `batching` and `calls`.
- A `gate` holds a consumer's work back.

This file imports nothing, so that a module without I/O can be used without the AWS client.
"""
