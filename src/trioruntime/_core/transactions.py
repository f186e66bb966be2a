"""How a database tells an HTTP request of its transactions, so that the response waits for them."""

from contextvars import ContextVar
from typing import Protocol


class OpenTransaction(Protocol):
    """A transaction whose block has not ended."""

    async def check_constraints(self) -> None:
        """Raise if a constraint would refuse a commit of what has been written so far."""

    async def commit_early(self) -> None:
        """Commit and close now. What the rest of the block does with the transaction raises."""


class TransactionWatcher(Protocol):
    """The task that opens a transaction calls these methods."""

    def transaction_began(self, transaction: OpenTransaction) -> None: ...

    def transaction_failed(self, transaction: OpenTransaction, in_commit: Exception | None) -> None:
        """Note that *transaction* has not committed. *in_commit* is its commit's own error."""

    async def transaction_committed(self, transaction: OpenTransaction) -> None: ...


transaction_watcher: ContextVar[TransactionWatcher | None] = ContextVar(
    "transaction_watcher", default=None
)
