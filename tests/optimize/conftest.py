"""Fixtures for the optimizers' tests."""

import numpy as np
import pytest


@pytest.fixture
def run_search():
    """Return a function that runs a search coroutine, and gives its result and its points."""

    def run_coroutine(search, compute_log_density):
        evaluated, values = [], None
        with np.errstate(all="ignore"):
            try:
                while True:
                    points = search.send(values)
                    evaluated.extend(points)
                    values = compute_log_density(points)
            except StopIteration as stop:
                return stop.value, np.array(evaluated)

    return run_coroutine
