"""Finds the code blocks, tables and inline code of the manual."""

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"(?ms)^(?:<!-- ([^\n]*) -->\n+)? *```(\w*)\n(.*?)^ *```")


@dataclass(frozen=True)
class Block:
    page: str
    language: str
    text: str
    mark: str
    """The comment before it, which in the tutorial is `run` or `file: NAME`."""

    def __str__(self):
        return f"{self.page}: {self.text.splitlines()[0][:50]}"


BLOCKS = [
    Block(page.name, language, dedent(text), mark)
    for page in PAGES
    for mark, language, text in _BLOCK.findall(page.read_text())
]


def prose(name):
    """A page without its code blocks."""
    (page,) = (page for page in PAGES if page.name == name)
    return _BLOCK.sub("", page.read_text())


def inline_code(text):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", text)]


def table_rows(name, *headings):
    """The cells of each row, in the page's tables whose first column has one of `headings`."""
    rows = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", prose(name)):
        header, _, *body = (
            [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
            for line in table.splitlines()
        )
        if header[0] in headings:
            rows += body
    assert rows, f"{name} has no table under {headings}."
    return rows
