"""What measured results share: the machine that they are from, and their files."""

import abc
from pathlib import Path
from typing import Any

from attnzoo.profiling.machine import Machine
from attnzoo.utils import plotting, storage
from attnzoo.utils.tables import Column, Format, Table, to_json


class Report(abc.ABC):
    machine: Machine

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """`machine` and `results`, as plain data."""

    @abc.abstractmethod
    def _table(self) -> Table:
        """Every column."""

    @abc.abstractmethod
    def _plot(self, path: storage.StrPath) -> None:
        """Draw and save."""

    def table(self, format: Format = "table") -> str:
        """As a table, JSON, CSV, Markdown or LaTeX. JSON and CSV include the device and versions.

        Args:
            format: "table", "json", "csv", "markdown" or "latex".
        """
        if format == "json":
            return to_json(self.to_dict())
        columns, rows = (table := self._table()).columns, table.rows
        if format == "csv":
            machine = [Column(key, key) for key in self.machine]
            return Table([*columns, *machine], [{**row, **self.machine} for row in rows]).render(format)
        return Table([column for column in columns if any(row.get(column.key) for row in rows)], rows).render(format)

    def save(self, path: storage.StrPath) -> None:
        """Write .json, .csv or a plot (.png, .pdf, .svg), by the name's ending."""
        plotting.check_output(path, also=plotting.DATA_SUFFIXES)
        suffix = Path(path).suffix.lower()
        if suffix in plotting.DATA_SUFFIXES:
            storage.write_text(path, self.table("json" if suffix == ".json" else "csv"))
        else:
            self._plot(path)

    def caption(self) -> str:
        """The device and versions, in one line."""
        machine = self.machine
        versions = {"CUDA": machine["cuda"], "ROCm": machine.get("hip"), "Triton": machine.get("triton")}
        detail = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
        if not detail:
            detail = (
                f"{machine['threads']} threads" if machine["device_type"] == "cpu" else machine["device_type"].upper()
            )
        return f"{machine['device']}, {detail}, torch {machine['torch']}, attnzoo {machine['attnzoo']}"

    def __str__(self) -> str:
        return f"{self.table()}\n\n{self.caption()}"


def milliseconds(value: float) -> str:
    """Three figures, and nothing finer than a microsecond."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2 if abs(value) >= 1 else 3}f}"
