import pytest


def slow(*cases):
    """Cases of a parametrised test that only --full runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]
