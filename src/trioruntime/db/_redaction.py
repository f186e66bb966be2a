"""Takes the values of rows out of the text of SQLAlchemy's and the drivers' errors.

The errors are changed in place, so every log handler sees the same text. Their types, their codes
and the fields that name a constraint, a table or a column stay.
"""

import re
import warnings

from sqlalchemy import exc

# The SQLSTATEs for which PostgreSQL's own first line holds only names and fixed words. Others, such
# as those for bad input (22) and for a syntax error (42601), quote a value.
CODES_WITHOUT_VALUES = re.compile(r"08|0A|23|25|3D|3F|40|42(?!601|602|704)|53|55|57")

# The same for SQLite, whose codes are too coarse, by the start of the text.
SQLITE_TEXTS_WITHOUT_VALUES = re.compile(
    r"[A-Z ]+ constraint failed|no such |database |table |attempt to write|cannot |interrupted"
)

# The function of PostgreSQL that runs RAISE, whose text and code are the program's own choice.
RAISE_FUNCTION = "exec_stmt_raise"

# A string, in any of its forms and also if it is not closed, or a number.
SQL_LITERAL = re.compile(
    r"""\b[Ee]' (?: [^'\\] | \\. | '' )*+ '?
    | ' (?: [^'] | '' )*+ '?
    | (?P<tag> \$ (?: [A-Za-z_]\w* )? \$ ) .*? (?: (?P=tag) | \Z )
    | (?<! [\w$] ) \d [\w.]*
    """,
    re.DOTALL | re.VERBOSE,
)

HIDDEN = "the message is hidden, since it may quote a value"


def ignore_warnings_with_keys() -> None:
    """Drop the ORM's warning of a duplicate key, which quotes it. The database's refusal follows.

    A filter of the program's own comes first.
    """
    text = r"New instance .* with identity key .* conflicts with persistent instance"
    warnings.filterwarnings("ignore", f"(?s){text}", exc.SAWarning, append=True)


def redact_chain(error: BaseException, wrappers: tuple[type[Exception], ...] = ()) -> None:
    """Redact each of SQLAlchemy's errors that a traceback of *error* would show.

    *wrappers* are another library's errors, which repeat the text of the driver's error that is
    their cause.
    """
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        each = pending.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, exc.StatementError):
            _redact_statement_error(each)
        elif isinstance(each, exc.PendingRollbackError):
            # A session repeats the text of the error that failed its flush.
            each.args = (str(each.args[0]).partition(" Original exception was")[0],)
        elif isinstance(each, wrappers) and (cause := each.__cause__) and each.args == cause.args:
            each.args = cause.args = (_safe_text(cause) or HIDDEN,)
        elif isinstance(each, BaseExceptionGroup):
            pending.extend(each.exceptions)
        pending += each.__cause__, each.__context__


def _redact_statement_error(error: exc.StatementError) -> None:
    # With asyncpg, `orig` is SQLAlchemy's adapter, and the driver's own error is its cause.
    originals: list[BaseException] = []
    original = error.orig
    while original is not None and original not in originals:
        originals.append(original)
        original = original.__cause__
    with_code = [each for each in originals if getattr(each, "sqlstate", None)]
    text = _safe_text(with_code[-1] if with_code else error.orig) or HIDDEN
    for original in originals:
        original.args = (text,)
        # asyncpg adds these two to the text.
        for field in vars(original).keys() & {"detail", "hint"}:
            setattr(original, field, None)
    kind = type(error.orig)
    error.args = (f"({kind.__module__}.{kind.__name__}) {text}",)
    error.hide_parameters = True
    if error.statement:
        error.statement = SQL_LITERAL.sub("?", error.statement)


def _safe_text(error: BaseException | None) -> str | None:
    """Return the first line of a driver's *error*, if that is known to quote no value."""
    line = str(error).partition("\n")[0]
    if hasattr(error, "sqlite_errorname"):
        return line if SQLITE_TEXTS_WITHOUT_VALUES.match(line) else None
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    if code is None:
        # These come from the client, and tell of a connection that was lost.
        is_lost = isinstance(error, OSError) or type(error).__name__ == "OperationalError"
        return line if is_lost else None
    function = getattr(error, "server_source_function", None) or getattr(
        getattr(error, "diag", None), "source_function", None
    )
    return line if CODES_WITHOUT_VALUES.match(code) and function != RAISE_FUNCTION else None
