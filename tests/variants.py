"""Keep the default run short: a costly test takes a few of its variants there, and the rest with `-m slow`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(values, *quick):
    assert set(quick) <= set(values)
    return [value if value in quick else slow(value) for value in values]
