"""What the integrations do to another library's functions, and when that library has changed."""

import importlib
import sys
from unittest import mock

import pytest

from attnzoo.integrations.patching import around


def library():
    class Library:
        @classmethod
        def load(cls, path, strict=True):
            """Its own words."""
            return cls, path, strict

    return Library


def test_a_wrapped_class_method_still_gets_the_subclass():
    base = library()
    around(base, "load", "_ path")(lambda original, cls, path: original(cls, path.upper()))
    derived = type("Derived", (base,), {})
    assert derived.load("a") == (derived, "A", True) and base.load.__doc__ == "Its own words."


@pytest.mark.parametrize("expected", ["cls file", "cls path strict more"])
def test_a_function_whose_parameters_changed_is_left_alone(expected):
    base = library()
    with pytest.raises(AttributeError, match="load takes other arguments"):
        around(base, "load", expected)(lambda *_: None)
    assert base.load("a") == (base, "a", True)


def test_an_unsupported_release_warns_and_still_imports(tmp_path, monkeypatch):
    (tmp_path / "torch_pruning.py").write_text("VERSION = 99")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if "torch_pruning" in name]:
            del sys.modules[name]
        with pytest.warns(UserWarning, match="does not support this version of torch_pruning"):
            assert importlib.import_module("torch_pruning").VERSION == 99
