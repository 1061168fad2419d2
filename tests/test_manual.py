"""The reference pages keep up with the code."""

import ast
import re
from pathlib import Path

import attnzoo

ROOT = Path(__file__).parents[1]


def test_api_reference_has_every_public_name():
    listed = re.findall(r"auto(?:function|class):: (\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert sorted(listed) == attnzoo.__all__


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(file.read_bytes()) for file in Path(attnzoo.__file__).parent.rglob("*.py")]
    source = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    quoted = re.findall(
        r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert quoted and [message for message in quoted if message not in source] == []
