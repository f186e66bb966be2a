"""What a database's failures become. Their texts hold no SQL, value or host."""

from sqlalchemy import exc

from .._core.errors import ServiceError

# By SQLSTATE, or by the name of SQLite's result code.
CONFLICTS = ("23", "40001", "40P01", "55P03", "SQLITE_BUSY", "SQLITE_LOCKED")
OUTAGES = ("08", "53", "57P")
FAILURES = (exc.StatementError, exc.PendingRollbackError)


class TransactionError(ServiceError):
    """A transaction failed and, unless this is a `CommitUnknown`, has been rolled back.

    The driver's error is the `__cause__`.
    """

    code = "transaction_failed"
    public_message = "The database could not complete the request."


class DatabaseUnavailable(TransactionError):
    """There was no connection to be had, or it was lost before the commit."""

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


def unavailable(name: str, error: Exception) -> DatabaseUnavailable:
    return DatabaseUnavailable(f"{name} could not connect ({_kind_of(error)})")


def unanswered_commit(name: str) -> CommitUnknown:
    return CommitUnknown(f"{name} was cancelled in a commit that gave no answer")


def translate(name: str, error: Exception, *, lost: bool, committing: bool) -> Exception:
    """Return what to raise for *error*: the same, if it is the caller's own.

    *lost* says whether the connection has gone.
    """
    state, kind = _state_of(error), _kind_of(error)
    if not (isinstance(error, FAILURES) or (lost and (committing or isinstance(error, OSError)))):
        return error
    failure: TransactionError
    if lost and committing:
        failure = CommitUnknown(f"{name} lost its connection in the commit ({kind})")
    elif lost or state.startswith(OUTAGES):
        failure = DatabaseUnavailable(f"{name} became unavailable ({kind})")
    elif isinstance(error, exc.IntegrityError) or state.startswith(CONFLICTS):
        failure = TransactionConflict(f"{name} refused the transaction ({kind})")
    else:
        failure = TransactionError(f"{name} failed the transaction ({kind})")
    failure.__cause__ = error
    return failure


def _state_of(error: Exception) -> str:
    original = getattr(error, "orig", error)
    names = ("sqlstate", "pgcode", "sqlite_errorname")
    return next(filter(None, (getattr(original, name, None) for name in names)), "")


def _kind_of(error: Exception) -> str:
    return " ".join(filter(None, [type(getattr(error, "orig", error)).__name__, _state_of(error)]))
