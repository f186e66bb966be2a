"""Everything between a received body and the call of a user's handler. There is no I/O here.

Each module imports only those above it in this list:

- `decoders` turns JSON text into the type that a handler's annotation names.
- `envelopes` first takes that text out of an SNS, S3 or EventBridge envelope.
- `routes` reads a handler's signature, and picks the handler for a message.
"""
