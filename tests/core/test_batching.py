"""The coroutine scheduler."""

import operator

import numpy as np

from demetropolis.core.batching import run_coroutines_batched
from demetropolis.core.state import State


def sum_log_densities(value, n_requests):
    total = 0.0
    for _ in range(n_requests):
        total += (yield np.array([[value]]), operator.attrgetter("log_density")).item()
    return total


def run_and_record(coroutines, batches, max_concurrent=None):
    def evaluate_points(points):
        batches.append(points[:, 0].tolist())
        return State(points, -points[:, 0])

    return run_coroutines_batched(coroutines, evaluate_points, max_concurrent)


def test_coroutines_share_batches_and_return_in_order():
    batches, coroutines = [], map(sum_log_densities, (1, 2, 3), (2, 0, 1))
    assert run_and_record(coroutines, batches) == [-2, 0, -3]
    assert batches == [[1, 3], [1]]


def test_next_coroutine_is_created_only_when_a_slot_is_free():
    batches, n_batches_at_creation = [], []

    def generate_coroutines():
        for value, n_requests in ((1, 1), (2, 3), (3, 1), (4, 1)):
            n_batches_at_creation.append(len(batches))
            yield sum_log_densities(value, n_requests)

    assert run_and_record(generate_coroutines(), batches, 2) == [-1, -6, -3, -4]
    assert batches == [[1, 2], [2, 3], [2, 4]]
    assert n_batches_at_creation == [0, 0, 1, 2]
