"""Rows of figures as text, JSON, CSV, Markdown or LaTeX. Names from users always stay plain text."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from attnzoo.utils.messages import unknown

Format = Literal["table", "json", "csv", "markdown", "latex"]

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "×": r"$\times$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "[": "{[}", "]": "{]}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    show: Callable[[Any], str] | None = None
    """Formats a number for people. Columns without it hold text."""


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Mapping[str, object]]

    def render(self, format: Format = "table") -> str:
        """JSON and CSV hold exact values under the columns' keys; the others are rounded for reading."""
        if format not in get_args(Format):
            raise ValueError(unknown("format", format, get_args(Format)))
        return getattr(self, f"_{format}")()

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        body = [
            ["" if (value := row.get(c.key)) is None else (c.show or str)(value) for c in self.columns]
            for row in self.rows
        ]
        return [[escape(printable(cell)) for cell in line] for line in [[c.heading for c in self.columns], *body]]

    def _table(self) -> str:
        from rich.cells import cell_len

        lines = self._cells(str)
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])

        def pad(cell: str, width: int, column: Column) -> str:
            space = " " * (width - cell_len(cell))
            return space + cell if column.show else cell + space

        return "\n".join("  ".join(map(pad, line, widths, self.columns)).rstrip() for line in lines)

    def _json(self) -> str:
        return to_json([{column.key: row.get(column.key) for column in self.columns} for row in self.rows])

    def _csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(column.key for column in self.columns)
        writer.writerows([_inert(row.get(column.key)) for column in self.columns] for row in self.rows)
        return text.getvalue().removesuffix("\n")

    def _markdown(self) -> str:
        lines = self._cells(lambda cell: re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", cell))
        lines.insert(1, ["---:" if column.show else "---" for column in self.columns])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def _latex(self) -> str:
        head, *body = (" & ".join(line) + r" \\" for line in self._cells(lambda c: c.translate(str.maketrans(_LATEX))))
        alignment = "".join("r" if column.show else "l" for column in self.columns)
        begin = rf"\begin{{tabular}}{{{alignment}}}"
        return "\n".join([begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def to_json(value: object) -> str:
    """Strict JSON: a value that is not finite becomes null."""
    return json.dumps(_finite(value), indent=2, default=str)


def count(value: float) -> str:
    """A count in powers of a thousand.

    >>> count(11_689_512), count(580)
    ('11.69 M', '580')
    """
    for power, unit in ((12, "T"), (9, "G"), (6, "M"), (4, "k")):
        if abs(value) >= 10**power:
            return f"{value / 1000 ** (power // 3):.2f} {unit}"
    return f"{value:,.0f}"


def mebibytes(value: float) -> str:
    return f"{value / 2**20:,.1f}"


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _inert(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless a quote comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
