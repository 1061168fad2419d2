"""Run the recipes of docs/frameworks.md, which need a library and so are not among the docs' own snippets."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/frameworks.md"


def run_recipe(heading, **names):
    """The variables after the section's code has run with the user's own `names`."""
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    exec("".join(re.findall(r"```py\n(.*?)```", section, re.DOTALL)), names)
    return names
