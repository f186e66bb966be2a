"""Grouping and matching the reasons of dead letters."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from ._text import counted, escaped

# What stands for an ID or a number in a pattern.
PLACEHOLDER = "<*>"

# How many of the reasons that share a pattern are listed under it.
MAX_EXAMPLES = 3

# A shorter word is never taken for an ID as a whole.
MIN_ID_LENGTH = 8

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
WORD = re.compile(r"[0-9A-Za-z]+")
HEXADECIMAL = re.compile(r"(0x)?[0-9a-f]+", re.IGNORECASE)
DIGITS = re.compile(r"[0-9]+")

# Digits inside a word are kept, because they are part of a name such as `Http404Error`.
OUTER_DIGITS = re.compile(r"^[0-9]+|[0-9]+$")

# The parts of one number, date or time, once each has been replaced.
JOINED_PLACEHOLDERS = re.compile(rf"{re.escape(PLACEHOLDER)}([-.,:]{re.escape(PLACEHOLDER)})+")


def pattern_of(reason: str) -> str:
    """Return *reason* with a placeholder for each ID and number."""
    pattern = WORD.sub(_mask_word, UUID.sub(PLACEHOLDER, reason))
    return JOINED_PLACEHOLDERS.sub(PLACEHOLDER, pattern)


def _mask_word(match: re.Match[str]) -> str:
    word = match[0]
    if len(word) >= MIN_ID_LENGTH and (
        HEXADECIMAL.fullmatch(word) or len(DIGITS.findall(word)) > 1
    ):
        return PLACEHOLDER
    return OUTER_DIGITS.sub(PLACEHOLDER, word)


def matches(reason: str, texts: Iterable[str]) -> bool:
    """Say whether one of *texts* is in *reason*, or in what `summary_lines` prints for it."""
    forms = (reason, escaped(reason), escaped(pattern_of(reason)))
    return any(text in form for text in texts for form in forms)


def summary_lines(reasons: Counter[str]) -> list[str]:
    """Return a count for each pattern, the largest first, with its commonest reasons below it."""
    by_pattern = defaultdict[str, Counter[str]](Counter)
    for reason, count in sorted(reasons.items()):
        by_pattern[pattern_of(reason)][reason] = count
    lines = []
    for pattern, members in sorted(by_pattern.items(), key=lambda item: -item[1].total()):
        if len(members) == 1:
            [reason] = members
            lines.append(f"{members.total():>7,}  {escaped(reason)}")
            continue
        lines.append(f"{members.total():>7,}  {escaped(pattern)}")
        for reason, count in members.most_common(MAX_EXAMPLES):
            lines.append(f"{count:>14,}  {escaped(reason)}")
        if len(members) > MAX_EXAMPLES:
            lines.append(f"{'':>14}  and {counted(len(members) - MAX_EXAMPLES, 'other')}")
    return lines
