"""The text and the JSON that `trioruntime describe` prints."""

import dataclasses
import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from .. import Need
from ._description import Description
from ._iam import policy_text
from ._text import escaped

# The verb for whether a need is read, and whether it is written.
VERBS = {
    (True, True): "reads and writes",
    (True, False): "reads",
    (False, True): "writes",
    (False, False): "uses",
}


def as_text(found: Description, stop: str, policy: dict[str, Any], notes: Sequence[str]) -> str:
    lines = ["Members, in the order of opening:"]
    for number, member in enumerate(found.members, 1):
        lines.append(f"{number:>3}. {member.path} ({type(member.component).__name__})")
        lines += [f"       {line}" for line in dict.fromkeys(_lines(member.needs, member.uses))]
    if found.outside:
        lines += ["Other code:", *(f"       {line}" for line in _lines(found.outside, ()))]
    lines += ["", "The stop:", *_wrapped(f"{found.root.name} {stop}.")]
    lines += _wrapped("The members drain together, and close in the reverse order.")
    lines += ["", "The least IAM policy:", *policy_text(policy).splitlines()]
    lines += ["", "Notes:", *(line for note in notes for line in _wrapped(note))]
    return "\n".join(map(escaped, lines))


def as_json(
    found: Description, seconds: dict[str, float], policy: dict[str, Any], notes: Sequence[str]
) -> str:
    members = [
        {
            "name": member.path,
            "type": type(member.component).__name__,
            "needs": [dataclasses.asdict(need) for need in member.needs],
            "uses": member.uses,
        }
        for member in found.members
    ]
    stop = {name: round(value, 2) for name, value in seconds.items()}
    whole = {"name": found.root.name, "members": members, "stop": stop, "policy": policy}
    return json.dumps(whole | {"notes": notes}, indent=2)


def _wrapped(text: str) -> list[str]:
    indents: dict[str, Any] = {"initial_indent": "  - ", "subsequent_indent": "    "}
    return textwrap.wrap(
        escaped(text), 100, break_on_hyphens=False, break_long_words=False, **indents
    )


def _lines(needs: Sequence[Need], uses: Sequence[str]) -> Iterator[str]:
    for need in needs:
        verb = "runs" if need.kind == "handler" else VERBS[bool(need.reads), bool(need.writes)]
        place = " ".join(each for each in (need.account, need.region) if each)
        line = f"{verb} {need.kind} {need.name}" + (f" in {place}" if place else "")
        yield line + (f", for {need.purpose}" if need.purpose else "")
    if uses:
        yield f"uses {', '.join(uses)}"
