"""Blanks the secrets that URLs hold, in text and in the errors that are logged."""

import functools
import re
import traceback
from collections.abc import Sequence

BLANK = "***"

# What follows a URL's "://", up to its "@". The user is included, because some services put a token
# there. The first branch is for a password with an unescaped "/", and passes over a host's port.
CREDENTIALS = re.compile(r"""\A(?:[^\s/:\["]*:(?!\d+[/?#"',])\S*|[^\s/"]*)@""")

# A query in a quoted string, which may hold spaces, and may follow a relative address with no "/".
QUOTED_QUERY = re.compile(
    r"""(?<![\w\\]) (?P<head> (?P<quote> ['"] ) [^'"?\n]* \? ) [^'"\s=]* =
    (?: (?! (?P=quote) ) . )*+ (?= (?P=quote) )""",
    re.VERBOSE,
)

# urllib and httpx take a password for the port if they cannot parse its URL, and quote it alone.
BAD_PORT = re.compile(
    r"((?:nonnumeric port:|Invalid port:|Port could not be cast to integer value as) '"
    r"|with base 10: '(?=[^'\n]*@))[^'\n]*"
)

WORD = re.compile(r'[^\s"]+')
QUERY_START = re.compile(r"[?#]")

# At the end of a word, these are taken for the sentence's, and not for the URL's.
CLOSING_PUNCTUATION = "')]}>,.;:\\"


def blank_secrets(text: str) -> str:
    """Return *text* without the user, the password, the query or the fragment of any URL."""
    if "@" in text:
        # Each part is searched alone, so that the time stays linear for text from outside.
        start, *parts = text.split("://")
        text = "://".join([start, *(CREDENTIALS.sub(f"{BLANK}@", part) for part in parts)])
    if "?" in text or "#" in text:
        text = WORD.sub(_blank_query, QUOTED_QUERY.sub(rf"\g<head>{BLANK}", text))
    return BAD_PORT.sub(rf"\1{BLANK}", text) if "'" in text else text


def _blank_query(match: re.Match[str]) -> str:
    word = match[0]
    bare = word.rstrip(CLOSING_PUNCTUATION)
    start = QUERY_START.search(bare, bare.index("/")) if "/" in bare else None
    if start is None:
        return word
    address, query = bare[: start.end()], bare[start.end() :]
    # Some clients quote only the path and the query. A fragment with no "=" is a link's anchor.
    is_secret = "=" in query or (query and "://" in address and start[0] == "?")
    return address + BLANK + word[len(bare) :] if is_secret else word


def without_secrets(error: BaseException) -> BaseException:
    """Return *error*, or a copy for the log if its traceback would show a URL's secrets.

    The copy prints like *error*, with its chain and its members. *error* is not changed, because
    the program may still use it.
    """
    shown = _shown_with(error)
    if all(blank_secrets(text) == text for each in shown for text in _texts_of(each)):
        return error
    copies: dict[int, ErrorCopy] = {}

    def copy_of(original: BaseException) -> ErrorCopy:
        if id(original) not in copies:
            members = [copy_of(member) for member in _members_of(original)]
            copies[id(original)] = _copy(original, members)
        return copies[id(original)]

    for each in shown:
        if (earlier := _earlier_than(each)) is not None:
            copy_of(each).follow(copy_of(earlier), is_cause=earlier is each.__cause__)
    return copy_of(error)


class ErrorCopy(Exception):
    """Has the text of an error, and none of its attributes, such as the request that failed."""

    def follow(self, earlier: BaseException, *, is_cause: bool) -> None:
        if is_cause:
            self.__cause__ = earlier
        else:
            self.__context__ = earlier


def _copy(error: BaseException, members: Sequence[ErrorCopy]) -> ErrorCopy:
    text, *notes = map(blank_secrets, _texts_of(error))
    original_kind: type = type(error)
    kind = _class_named_like(original_kind)
    copy = kind(text, members) if members else kind(text)
    for note in notes:
        copy.add_note(note)
    frames = "".join(traceback.format_tb(error.__traceback__))
    if (blanked := blank_secrets(frames)) == frames:
        return copy.with_traceback(error.__traceback__)
    # The URL is written in a line of the source, which a handler would read from its file.
    copy.add_note(f"It was raised here:\n{blanked.rstrip()}")
    return copy


@functools.lru_cache(maxsize=256)
def _class_named_like(kind: type) -> type[ErrorCopy]:
    bases = (ExceptionGroup, ErrorCopy) if issubclass(kind, BaseExceptionGroup) else (ErrorCopy,)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    # A group's own `__str__` would add the count of its members, which the text has already.
    return type(kind.__name__, bases, {**names, "__str__": lambda self: self.args[0]})


def _shown_with(error: BaseException) -> list[BaseException]:
    """Return *error*, and each other error that its traceback shows."""
    found: dict[int, BaseException] = {}
    pending: list[BaseException | None] = [error]
    while pending:
        each = pending.pop()
        if each is not None and id(each) not in found:
            found[id(each)] = each
            pending += [_earlier_than(each), *_members_of(each)]
    return list(found.values())


def _earlier_than(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _members_of(error: BaseException) -> Sequence[BaseException]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def _texts_of(error: BaseException) -> list[str]:
    """Return the text of *error*, and then its notes."""
    try:
        return [str(error), *map(str, getattr(error, "__notes__", ()))]
    except Exception:
        return ["<exception str() failed>"]
