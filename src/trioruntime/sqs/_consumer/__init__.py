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

The stages are `poll`, `convert`, `invoke`, `acknowledge` and `heartbeat`. They never import each
other. They share state through these owners, which `parts` creates:

    leases     LeaseTable     every message that is held, and its final verdict
    gates      Gates          whether a poll or a handler may begin
    capacity   PollStatus     the open polls, and the latest poll's error
    tries      Tries          how many tries of its own each message has had
    failures   FailurePolicy  a verdict's delay or reason, and the report of a failure

Within `invoke`, a message waits in the `backlog`, which keeps the order of FIFO groups. `call` runs
its handler, `endings` says how that ended, and `verdicts` says what becomes of the message. A
single message is a batch of one.

Under limits, a call goes through `admission` first. That asks the `limiter`, which runs in `open`.
A refused message waits in `waiting`, or is parked in the database, where `holdings` keeps what the
consumer has leased.

To add a condition for taking on work, see `_messaging/gate.py`. `requirements`, `sharing` and
`quarantine` are examples.

To add a stage, write its module, start it in `Consumer.work` (or in `Consumer.open`, if it must
outlast the handlers), and name it among the stages in the import contracts in `pyproject.toml`.
A stage between `poll` and `invoke` must pass on every lease, in order, because only `invoke` gives
a lease's slot back. It must also close the channel that it sends to when its input ends, because
that is how a graceful stop reaches the next stage.
"""
