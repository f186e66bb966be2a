"""Finds the Python blocks of a Markdown page."""

import re
import textwrap
from dataclasses import dataclass

FENCE = re.compile(r"^( *)```(?:python|py)\b.*?\n(.*?)^\1```", re.S | re.M)
SAVE_AS = re.compile(r"\b[Ss]ave\b[^`]*`([\w/]+\.py)`")


@dataclass(frozen=True)
class Block:
    # The number of the page's line on which the code begins.
    line: int
    source: str
    # The name under which the paragraph before the block tells the reader to save it.
    file_name: str | None

    def padded(self):
        """Return the source after enough blank lines that a traceback gives the page's lines."""
        return "\n" * (self.line - 1) + self.source


def python_blocks(text):
    blocks = []
    for match in FENCE.finditer(text):
        paragraph = text[: match.start()].rstrip().rpartition("\n\n")[2]
        save_as = SAVE_AS.search(paragraph)
        line = text.count("\n", 0, match.start(2)) + 1
        blocks.append(Block(line, textwrap.dedent(match[2]), save_as and save_as[1]))
    return blocks


def joined(blocks):
    """Return the blocks as one module, with the line numbers of the page."""
    source = ""
    for block in blocks:
        source += "\n" * (block.line - 1 - source.count("\n")) + block.source
    return source
