"""The SQS consumer. Start reading at `consumer.py`, which creates and connects the rest.

    +-------- free slots --------+
    v                            |
  poll ==> convert ==> invoke ---+              ==> is a memory channel
    |                    |
    | admit              | decide
    v                    v
  +------- lease table -------+ --> acknowledge
                ^
            heartbeat

The stages are `poll`, `convert`, `invoke` (with `invoke_batch`), `acknowledge` and `heartbeat`.
They never import each other. They share state through these owners, and each stage is given only
the owners that it needs:

    leases     LeaseTable        every message that is held, and its verdict
    capacity   ConsumerCapacity  the free slots, and the number of running handlers
    capacity   PollStatus        the open polls, and the latest poll's error
    intake     Intake            whether new work may begin
    failures   FailurePolicy     the verdict for a message that failed or was interrupted

A body that is stored in S3 passes through `convert` as a `Payload` (in `payload`). `invoke` has
`PayloadLoader` (in `load`) fetch and decode it just before the handler begins.

To add a stage, write its module, start it in `Consumer.work` (or in `Consumer.open`, if it must
outlast the handlers), and name it among the stages in the import contracts in `pyproject.toml`.
A stage between `poll` and `invoke` must pass on every lease, in order, because only `invoke` gives
a lease's slot back. It must also close the channel that it sends to when its input ends, because
that is how a graceful stop reaches the next stage.
"""
