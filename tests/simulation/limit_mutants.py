"""The mutants of the limits: for each, the fault, the file, the right text and the wrong text."""

LIMIT_MUTANTS = [
    (
        "a message's second limit is ignored",
        "_messaging/ledger.py",
        "for key in request.keys:\n            since =",
        "for key in request.keys[:1]:\n            since =",
    ),
    (
        "a limit counts only the permits of one consumer",
        "_messaging/ledger.py",
        "sum(count for count, _ in state.holders.values())",
        "self.held(key)",
    ),
    (
        "a limit's rate forgets its starts twice as fast",
        "_messaging/ledger.py",
        "state.level - elapsed * quota.number",
        "state.level - 2 * elapsed * quota.number",
    ),
    (
        "a limit's permit outlives its holder by an hour",
        "limits/_round.py",
        "life=PERMIT_LIFE",
        "life=3600",
    ),
    (
        "a permit is kept when another limit refuses",
        "sqs/_consumer/limiter.py",
        "self._local.undo(unused, spent_until)",
        "pass",
    ),
    (
        "a limit's free permit wakes no message",
        "sqs/_consumer/limiter.py",
        "if self.lines.check_now(key):",
        "if False:",
    ),
    (
        "a handler goes on without its limit's permit",
        "sqs/_consumer/holdings.py",
        "lease.cancel_handler()",
        "pass",
    ),
    (
        "a limit's slot is used however late it comes",
        "sqs/_consumer/admission.py",
        "if late > allowed * tolerance:",
        "if False:",
    ),
    (
        "a message that is deferred for a limit has had a try",
        "sqs/_consumer/admission.py",
        "tries=lease.attempt - 1)",
        "tries=lease.attempt)",
    ),
    (
        "a message that a limit parks has had a try",
        "limits/_parked.py",
        '"tries": attempt - 1}',
        '"tries": attempt}',
    ),
    (
        "a message that a limit parks is not stored",
        "limits/_round.py",
        "self._messages.park(parked)",
        "pass",
    ),
    (
        "a limit forgets a line that has one message left",
        "limits/_round.py",
        "if len(found) <= count:",
        "if len(found) <= count + 1:",
    ),
    (
        "a limit parks a FIFO message",
        "limits/_round.py",
        " and candidate.request.group is None:",
        ":",
    ),
    (
        "a message keeps its slot while it waits for a limit's key",
        "sqs/_consumer/backlog.py",
        "self.held.rest(self._group_of(first)) if key.value else 0",
        "0",
    ),
    (
        "an error from a limit's key function reaches the consumer",
        "sqs/_consumer/admission.py",
        "except Exception as error:",
        "except DecodeError as error:",
    ),
]
