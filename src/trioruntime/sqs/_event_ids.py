"""The ID that stays the same in every copy of an event."""

# Publishers and the outbox send the ID in this attribute. An inbox stores its value.
EVENT_ID_ATTRIBUTE = "trioruntime.event_id"
