"""The errors that are raised for a database's failures. Their texts hold no SQL, value or host."""

import errno
import re

from sqlalchemy import exc

from .. import ServiceError

# The codes below are prefixes of a SQLSTATE, or of the name of SQLite's result code.

# These become a `TransactionConflict`.
CONFLICT_CODES = (
    "23",  # A constraint was violated.
    "40001",  # The transaction could not be serialized.
    "40P01",  # There was a deadlock.
    "55P03",  # A lock was not available.
    "SQLITE_BUSY",
    "SQLITE_LOCKED",
)

# These become a `DatabaseUnavailable`.
OUTAGE_CODES = (
    "08",  # The connection failed.
    # The server is out of resources: in general, or of disk space, memory or connections. The rest
    # of the class, 53400, means that one query passed a limit such as `temp_file_limit`.
    "53000",
    "53100",
    "53200",
    "53300",
    "57P",  # The server is shutting down or starting, or has ended the session.
)

# These are no conflict. A missing value is the program's error, so a retry would fail again.
NOT_NULL_CODES = ("23502", "SQLITE_CONSTRAINT_NOTNULL")

# A write was refused, because the transaction or the whole server is read-only.
READ_ONLY_CODE = "25006"

# Why a connect failed, by a pattern in the driver's text. psycopg gives no code for these, and the
# text itself names the host and the user. The first match counts. A group is an option's name.
CONNECT_REASONS = (
    (r"authentication failed|no password supplied", "the user or password was refused"),
    (r"no pg_hba\.conf entry", "pg_hba.conf does not allow this client"),
    (r"database .* does not exist|no such database", "the database does not exist"),
    (r"too many clients|too many connections|slots are reserved", "there are too many connections"),
    (r"the database system is", "the server is starting or stopping"),
    (r"session is read-only|hot standby mode|target attribute", "target_session_attrs is not met"),
    (r"invalid \"?(\w+)\"? value", "the option {} has a bad value"),
    (r"`(\w+)` parameter must", "the option {} has a bad value"),
    (r"(?:bad value for|for connection option) \"?(\w+)", "the option {} has a bad value"),
    (rf"Connection refused|Errno {errno.ECONNREFUSED}\]", "the connection was refused"),
    (r"resolve host|translate host|gaierror", "the host's name was not found"),
    (r"timeout expired|timed out|TimeoutError", "it timed out"),
    (r"SSL|certificate", "TLS could not be set up"),
)

INNER_COMMIT = "{} commits when the transaction ends; don't commit inside"
INNER_ROLLBACK = "this transaction on {} was rolled back from inside"

# What SQLAlchemy raises when a statement fails, and for later statements in the same transaction.
STATEMENT_ERRORS = (exc.StatementError, exc.PendingRollbackError)


class TransactionError(ServiceError):
    """A transaction failed and, unless this is a `CommitUnknown`, has been rolled back.

    The driver's error is the `__cause__`.
    """

    code = "transaction_failed"
    public_message = "The database could not complete the request."


class DatabaseUnavailable(TransactionError):
    """There was no connection, it was lost before the commit, or the writer turned read-only."""

    code = "database_unavailable"
    status = 503
    public_message = "The database is unavailable."


class TransactionConflict(TransactionError):
    """A constraint, a deadlock, a lock or a concurrent transaction stood in the way."""

    code = "transaction_conflict"
    status = 409
    public_message = "The request conflicts with the current data."


class CommitUnknown(TransactionError):
    """The commit was sent but not answered, so it may or may not have taken effect."""

    code = "commit_unknown"
    public_message = "It is not known whether the change was saved."


def connect_error(database_name: str, error: Exception) -> DatabaseUnavailable:
    text = f"{database_name} could not connect ({describe_driver_error(error)})"
    cause = _driver_error(error)
    for pattern, reason in CONNECT_REASONS:
        if match := re.search(pattern, f"{type(cause).__name__}: {cause}"):
            return DatabaseUnavailable(f"{text}: {reason.format(*match.groups())}")
    return DatabaseUnavailable(text)


def read_only_error(database_name: str) -> DatabaseUnavailable:
    return DatabaseUnavailable(f"{database_name} has turned read-only ({READ_ONLY_CODE})")


def is_refused_write(error: Exception) -> bool:
    return isinstance(error, exc.DBAPIError) and error_code(error) == READ_ONLY_CODE


def unanswered_commit_error(database_name: str) -> CommitUnknown:
    return CommitUnknown(f"{database_name} was cancelled in a commit that gave no answer")


def translate_error(
    database_name: str, error: Exception, *, connection_lost: bool, committing: bool
) -> Exception:
    """Return the `TransactionError` for *error*, or *error* itself if it is the caller's own."""
    # When the connection is lost, a driver may raise an error that SQLAlchemy does not wrap. In a
    # commit any error is taken to be one of those. Before the commit, only an `OSError` is.
    is_unwrapped = connection_lost and (committing or isinstance(error, OSError))
    if not (isinstance(error, STATEMENT_ERRORS) or is_unwrapped):
        return error
    code = error_code(error)
    description = describe_driver_error(error)
    failure: TransactionError
    if connection_lost and committing:
        failure = CommitUnknown(
            f"{database_name} lost its connection in the commit ({description})"
        )
    elif connection_lost or code.startswith(OUTAGE_CODES):
        failure = DatabaseUnavailable(f"{database_name} became unavailable ({description})")
    elif code in NOT_NULL_CODES:
        failure = TransactionError(f"{database_name} refused a null value ({description})")
    elif isinstance(error, exc.IntegrityError) or code.startswith(CONFLICT_CODES):
        failure = TransactionConflict(f"{database_name} refused the transaction ({description})")
    else:
        failure = TransactionError(f"{database_name} failed the transaction ({description})")
    failure.__cause__ = error
    return failure


def _driver_error(error: Exception) -> object:
    """Return the driver's error that SQLAlchemy wrapped in *error*, or else *error* itself."""
    return getattr(error, "orig", error)


def error_code(error: Exception) -> str:
    """Return the SQLSTATE or the name of SQLite's result code, or "" if there is neither."""
    for attribute in ("sqlstate", "pgcode", "sqlite_errorname"):
        code: str | None = getattr(_driver_error(error), attribute, None)
        if code:
            return code
    return ""


def describe_driver_error(error: Exception) -> str:
    """Return the type and code of the driver's error. Its text may quote SQL, values or a host."""
    type_name = type(_driver_error(error)).__name__
    code = error_code(error)
    return f"{type_name} {code}" if code else type_name
