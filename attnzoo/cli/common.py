"""Options and parsing that several commands share."""

import ast
import contextlib
import importlib
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TypeVar, get_args

import typer

from attnzoo.utils.messages import unknown
from attnzoo.utils.tables import Format, printable

_Choice = TypeVar("_Choice", bound=str)


def parse_budget(text: str) -> dict[str, float]:
    """'macs=0.25', 'params=5%' or both, with a comma between."""
    pairs = [part.partition("=") for part in split_commas(text)]
    with contextlib.suppress(ValueError, typer.BadParameter):
        budget = {
            cost.strip().lower(): float(share[:-1]) / 100 if share.endswith("%") else parse_ratio(share)
            for cost, _, share in pairs
        }
        if budget and len(budget) == len(pairs):
            return budget
    raise typer.BadParameter(f"A budget is like macs=0.25, params=5% or macs=0.25,params=0.05; got {text!r}.")


def parse_ratio(text: str) -> float:
    """'0.5' or '1/16'."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise typer.BadParameter(f"R is a number or a fraction, such as 0.5 or 1/16; got {text!r}.") from None


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A timm name, torchvision:NAME, one of our networks, an SR checkpoint, or package.module:factory.",
    ),
]
ModelOptions = Annotated[
    list[str] | None,
    typer.Option("--model-option", "-m", metavar="KEY=VALUE", help="An option of the model, such as scale=2."),
]
Inject = Annotated[
    str | None, typer.Option("--inject", metavar="BLOCK", help="Inject this block first. se+ca stacks two.")
]
Ratio = Annotated[
    float | None,
    typer.Option("-R", parser=parse_ratio, metavar="R", help="The block's elastic ratio, such as 1.2 or 1/16."),
]
Budget = Annotated[
    Any,
    typer.Option(
        parser=parse_budget,
        metavar="macs=SHARE,params=SHARE",
        help="In place of -R: the largest R that adds at most this share of the model's cost.",
    ),
]
BlockOptions = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="Another option of the block, such as scale=4."),
]
Targets = Annotated[list[str] | None, typer.Option("--target", metavar="PATTERN", help="Inject only here.")]
Exclude = Annotated[list[str] | None, typer.Option("--exclude", metavar="PATTERN", help="Do not inject here.")]
Where = Annotated[
    str,
    typer.Option(
        metavar="branch|output|after|skip",
        help="Before the addition, after the residual block, on each target's output, or on a skip connection.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="N,C,H,W", help="The shape of each argument of the model. Default: guessed."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OutputFormat = Annotated[str, typer.Option("--format", metavar="table|json|csv|markdown|latex")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or mps. Default: the best available.")]
Save = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="Write .json, .csv, .png, .pdf or .svg. Repeatable.")
]
Load = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="What attnzoo.load opens, or a checkpoint of ours, to load into MODEL."),
]
Upscaler = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help='A checkpoint of ours or any that spandrel opens, package.module:factory, or "bicubic".'
    ),
]
Scale = Annotated[int | None, typer.Option(help="2, 3, 4 or 8. A checkpoint knows its own.")]
LowRes = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Ready-made inputs, as in DIV2K. Default: bicubic downscaling.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting of the recipe, such as patch=48.")
]


def note(message: str) -> None:
    """Print one line to standard error."""
    print(printable(message), file=sys.stderr)


def one_of(kind: str, text: str, choices: Sequence[_Choice]) -> _Choice:
    """`text`, as the choice that it spells."""
    if text not in choices:
        raise ValueError(unknown(kind, text, choices))
    return choices[choices.index(text)]


def output_format(format: str, as_json: bool) -> Format:
    """The checked format. --json is short for --format json."""
    checked: Format = one_of("format", format, get_args(Format))
    if as_json and format not in ("table", "json"):
        raise ValueError(f"--json and --format {format} ask for different things. Give one.")
    return "json" if as_json else checked


def check_saves(paths: Iterable[Path] | None) -> None:
    """Raise now, before a long run, if --save could not write one of its files."""
    from attnzoo.utils import plotting

    for path in paths or ():
        plotting.check_output(path, also=plotting.DATA_SUFFIXES)


def split_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def parse_shape(text: str, option: str = "--input") -> tuple[int, ...]:
    """'1,3,224,224' or '1x3x224x224'."""
    sizes = re.split(r"\s*[,x×]\s*", text.strip("()[] "))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise ValueError(f"{option} takes positive integers with commas between, such as 1,3,224,224; got {text!r}.")
    return tuple(map(int, sizes))


def parse_shapes(texts: Iterable[str] | None) -> tuple[tuple[int, ...], ...]:
    return tuple(parse_shape(text) for text in texts or ())


def parse_options(pairs: Iterable[str] | None, **named: object) -> dict[str, Any]:
    """KEY=VALUE pairs, with Python literals as values, joined by those `named` options that are set."""
    options = {name: value for name, value in named.items() if value is not None}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not equals or not key:
            raise ValueError(f"Write an option as KEY=VALUE, such as scale=4; got {pair!r}.")
        if key in options:
            raise ValueError(f"The option {key} is given twice. Give it once.")
        if key == "R":
            options[key] = parse_ratio(text)
            continue
        try:
            options[key] = ast.literal_eval(text.capitalize() if text in ("true", "false", "none") else text)
        except (ValueError, SyntaxError):
            options[key] = text
    return options


def import_user_module(name: str) -> ModuleType:
    """Import a module from the current folder or the installed packages, or a .py file."""
    file = Path(name).resolve() if name.endswith(".py") else None
    if file and not file.is_file():
        raise FileNotFoundError(f"There is no file {name}.")
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    module = importlib.import_module(file.stem if file else name)
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise ValueError(f"Python already has another module called {file.stem}. Rename the file {name}.")
    return module
