"""Draws how messages flow through an App, as a Mermaid flowchart."""

import re

from .. import Need
from ._description import Description, Member

# The characters that Mermaid could read as its own syntax, Markdown or HTML.
SPECIAL = re.compile(
    r"""
      [^\w\ ./,-]
    | (?<![^\W_])_ | _(?![^\W_])  # An underscore is harmless only inside a word.
    | ^[^a-z]                     # This could begin a list.
    | (?<=direction)\             # "direction LR" is a command anywhere in a line.
    | (?<=www)\.                  # This would make a link.
    """,
    re.IGNORECASE | re.VERBOSE,
)


def flowchart(description: Description) -> str:
    """Return the chart. Members with no part in the flow of messages are left out."""
    nodes: dict[object, str] = {}
    lines = ["flowchart LR"]
    members = {member.path: member for member in description.members}

    def node(key: object, shape: str, label: str) -> str:
        # The ID is never made from a name, which could be a keyword such as `end`.
        if key not in nodes:
            nodes[key] = f"n{len(nodes) + 1}"
            lines.append(f"    {nodes[key]}" + shape.format(f'"{label}"'))
        return nodes[key]

    def box(member: Member) -> str:
        label = [f"{type(member.component).__name__} {member.path}"]
        label += [f"handler {need.name}" for need in member.needs if need.kind == "handler"]
        return node(member.path, "[{}]", "<br>".join(map(_text, label)))

    arrows = []
    leading = _leading_to_data(description)
    for member in description.members:
        for need in member.needs:
            if not _carries_messages(need):
                continue
            key = (need.kind, need.name, need.region, need.account)
            data = node(key, "([{}])", _text(f"{need.kind} {need.name}"))
            arrow = f'-->|"{_text(need.purpose)}"|' if need.purpose else "-->"
            if need.reads:
                arrows.append(f"    {data} {arrow} {box(member)}")
            if need.writes:
                arrows.append(f"    {box(member)} {arrow} {data}")
        used = [members[path] for path in member.uses if path in leading]
        arrows += [f"    {box(member)} -.-> {box(each)}" for each in used]
    return "\n".join([*lines, *dict.fromkeys(arrows)])


def _carries_messages(need: Need) -> bool:
    # The tables of the outbox, the inbox and the schedules are their own bookkeeping.
    is_bookkeeping = need.kind == "table" and not need.actions
    return (need.reads or need.writes) and not is_bookkeeping


def _leading_to_data(description: Description) -> set[str]:
    """Return the paths of the members that send messages, perhaps through others."""
    found = {
        member.path
        for member in description.members
        if any(need.writes and _carries_messages(need) for need in member.needs)
    }
    while more := {m.path for m in description.members if found.intersection(m.uses)} - found:
        found |= more
    return found


def _text(text: str) -> str:
    return SPECIAL.sub(lambda match: f"#{ord(match[0])};", text)
