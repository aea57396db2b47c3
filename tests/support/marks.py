"""Keeps a few cases of a test in `make test`, and leaves the others to `make test-long`."""

import pytest


def long_except(cases, *kept):
    """For `parametrize` with one name."""
    return [pytest.param(x, marks=() if x in kept else pytest.mark.long) for x in cases]
