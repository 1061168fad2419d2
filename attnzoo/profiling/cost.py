"""The result of `attnzoo.profile`, and its tables."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from attnzoo.utils.messages import unknown
from attnzoo.utils.tables import Column, Format, Table, count

Breakdown = Literal["module", "operator", "part"]

COST_COLUMNS = [
    Column("params", "Params", count),
    Column("macs", "MACs", count),
    Column("flops", "FLOPs", count),
    Column("elementwise", "Elementwise", count),
    Column("fvcore", "fvcore", count),
]


@dataclass
class Cost:
    """Counts for one forward pass of the whole batch."""

    params: int = 0
    """Parameters, trained or frozen. Shared ones count once."""
    macs: int = 0
    """Multiply-accumulates in convolutions and matrix products."""
    elementwise: int = 0
    """All other arithmetic: activations, norms, pooling, resizing, sums and products."""
    fvcore: int = 0
    """The total in fvcore's convention, which papers quote as "FLOPs": MACs, norms and resampling."""

    @property
    def flops(self) -> int:
        """2 · macs + elementwise."""
        return 2 * self.macs + self.elementwise

    def add(self, other: "Cost") -> None:
        self.params += other.params
        self.macs += other.macs
        self.elementwise += other.elementwise
        self.fvcore += other.fvcore

    def figures(self) -> dict[str, int]:
        """The five counts by name."""
        return {column.key: getattr(self, column.key) for column in COST_COLUMNS}


@dataclass(kw_only=True, repr=False)
class Profile(Cost):
    """What `attnzoo.profile` counted: a model's totals, and the same split three ways. Print it for a table."""

    input_shapes: list[tuple[int, ...]]
    """The shape of each tensor that the model was given."""
    uncounted: dict[str, int]
    """Operators that the totals leave out, with the number of calls."""
    by_module: dict[str, Cost]
    """Each module with everything inside it."""
    by_operator: dict[str, Cost]
    """By the operator's name in torch, such as "linear". These have no parameters."""
    host: Cost
    """All that is not `attention`."""
    attention: Cost
    """Injected blocks, and attnzoo blocks written into the model. Ghost counts as host unless injected."""

    def rows(self, by: Breakdown = "module", depth: int | None = 1) -> list[dict[str, Any]]:
        """One breakdown, then the total with what it leaves out.

        Args:
            by: "module", "operator", or "part" for host and attention.
            depth: How many levels of modules to list, or None for all.
        """
        if by not in get_args(Breakdown):
            raise ValueError(unknown("breakdown", by, get_args(Breakdown)))
        if by == "module":
            costs = {
                path: cost
                for path, cost in self.by_module.items()
                if (depth is None or path.count(".") < depth) and (cost.params or cost.flops)
            }
        elif by == "operator":
            costs = dict(sorted(self.by_operator.items(), key=lambda item: -item[1].flops))
        else:
            costs = {"host": self.host, "attention": self.attention}
        rows = [{by: name, **cost.figures()} for name, cost in [*costs.items(), ("total", self)]]
        if self.uncounted:
            rows[-1]["uncounted"] = ", ".join(self.uncounted)
        return rows

    def table(self, by: Breakdown = "module", depth: int | None = 1, format: Format = "table") -> str:
        """`rows` as a table, JSON, CSV, Markdown or LaTeX."""
        left_out = [Column("uncounted", "Not counted")] if self.uncounted else []
        return Table([Column(by, by.capitalize()), *COST_COLUMNS, *left_out], self.rows(by, depth)).render(format)

    def to_dict(self, depth: int | None = None) -> dict[str, Any]:
        """Everything, as plain data."""
        return {
            **self.figures(),
            "input_shapes": self.input_shapes,
            "uncounted": self.uncounted,
            "host": self.host.figures(),
            "attention": self.attention.figures(),
            "by_module": {row.pop("module"): row for row in self.rows("module", depth)[:-1]},
            "by_operator": {row.pop("operator"): row for row in self.rows("operator")[:-1]},
        }

    def __repr__(self) -> str:
        shown: dict[str, object] = {**self.figures(), **({"uncounted": self.uncounted} if self.uncounted else {})}
        return f"Profile({', '.join(f'{name}={value}' for name, value in shown.items())})"

    def __str__(self) -> str:
        return self.table()
