"""Databases, through SQLAlchemy, with transactions that are safe to cancel."""

from .._core.extras import needing_extra

with needing_extra("postgres", "trioruntime.db (for SQLite alone, the 'sqlite' extra will do)"):
    from ._async import Database
    from ._base import DatabaseStatistics
    from ._blocking import BlockingDatabase
    from ._errors import CommitUnknown, DatabaseUnavailable, TransactionConflict, TransactionError
    from ._proxies import Session, Transaction
    from ._rds_iam import rds_iam
    from ._registry import Databases

__all__ = [
    "BlockingDatabase",
    "CommitUnknown",
    "Database",
    "DatabaseStatistics",
    "DatabaseUnavailable",
    "Databases",
    "Session",
    "Transaction",
    "TransactionConflict",
    "TransactionError",
    "rds_iam",
]
