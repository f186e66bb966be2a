"""Everything between a received body and the call of a user's handler. There is no I/O here.

Each module imports only those above it in this list:

- `decoders` turns JSON text into the type that a handler's annotation names.
- `unopened` refuses an envelope that reaches a type which was written for its content.
- `envelopes` first takes the text out of an SNS, S3 or EventBridge envelope.
- `scopes` refuses inbox handlers that would take each other's events for duplicates.
- `routes` reads a handler's signature, and picks the handler for a message.
"""
