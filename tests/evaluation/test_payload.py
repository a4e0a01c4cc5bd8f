"""Copies of a model compute its function, with independent noise."""

import copy
import functools
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import demetropolis as dm
from demetropolis.evaluation.payload import ModelCopy, serialize_model
from demetropolis.evaluation.worker import run_executor_task

ORIGIN = np.zeros((1, 1))


def evaluate_copy(payload, n_calls):
    model = ModelCopy(payload)
    return [model.call(ORIGIN).values[0] for _ in range(n_calls)]


@pytest.mark.parametrize(
    ("source", "draw_noise"),
    [
        (np.random.default_rng(0), lambda source: source.normal()),
        (np.random.default_rng(0), lambda source: source.spawn(1)[0].normal()),
        (np.random.RandomState(0), lambda source: source.uniform()),
        (random.Random(0), lambda source: source.random()),
        (stats.uniform(), lambda source: source.rvs()),
    ],
)
def test_copies_draw_independent_noise_after_their_first_call(source, draw_noise):
    payload = serialize_model(dm.Model(lambda x: draw_noise(source), 1))
    assert len({value for _ in range(3) for value in evaluate_copy(payload, 5)[1:]}) == 12


def test_generator_seeded_on_import_gives_independent_noise(monkeypatch):
    module, values = types.ModuleType("noisy_simulator"), set()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    payload = serialize_model(dm.Model(lambda x: module.rng.normal(), 1))
    for _ in range(3):
        module.rng = np.random.default_rng(0)  # as in a new worker
        values.update(evaluate_copy(payload, 5)[1:])
    assert len(values) == 12


def test_common_random_numbers_stay_deterministic():
    template, reused = np.random.default_rng(0), np.random.default_rng(1)
    state = reused.bit_generator.state

    def compute_log_density(x):
        reused.bit_generator.state = state
        return copy.deepcopy(template).normal() + reused.normal()

    payload = serialize_model(dm.Model(compute_log_density, 1))
    assert evaluate_copy(payload, 3) == [compute_log_density(0)] * 3


def test_cached_helpers_are_serialized():
    @functools.cache
    def compute_fibonacci(n):
        return n if n < 2 else compute_fibonacci(n - 1) + compute_fibonacci(n - 2)

    class Simulator:
        @functools.cached_property
        def offset(self):
            return 0.5

        def __call__(self, x):
            return compute_fibonacci(50) + self.offset

    assert evaluate_copy(serialize_model(dm.Model(Simulator(), 1)), 1) == [12586269025.5]


def test_cached_helper_in_a_script_reaches_workers(launch_script):
    source = """
        import functools
        import demetropolis as dm

        @functools.lru_cache(maxsize=2)
        def load_scale():
            return 2.0

        model = dm.Model(lambda x: -load_scale() * x @ x, 1)
        print(dm.sample(model, dm.RandomWalk(1), 3, warmup=0, workers=2).draws.shape)
    """
    output, errors = launch_script(source).communicate(timeout=120)
    assert output == "(4, 3, 1)\n", errors


def test_fixed_array_is_serialized_once():
    data = np.ones(100_000)
    model = dm.Model(lambda a, data: a + data.sum(), parameters={"a": dm.Real(), "data": data})
    payload = serialize_model(model)
    assert len(payload) < 1.1 * data.nbytes
    assert evaluate_copy(payload, 1) == [100_000]


def test_each_thread_has_its_own_copy():
    class Counter:
        n_calls = 0

        def __call__(self, x):
            self.n_calls += 1
            return float(self.n_calls)

    payload = serialize_model(dm.Model(Counter(), 1))
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        replies = [
            thread.submit(run_executor_task, "counter", ORIGIN, sent_payload, None).result()
            for thread, sent_payload in ((first, payload), (first, None), (second, None))
        ]
    assert [reply.value.values[0] for reply in replies] == [1, 2, 1]


def test_jax_precision_reaches_workers(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setenv("JAX_ENABLE_X64", "0")
    was_enabled = jax.config.jax_enable_x64
    try:
        jax.config.update("jax_enable_x64", True)
        data = jax.numpy.array(1 + 1e-12)
        payload = serialize_model(dm.Model(lambda x: float(data + x[0]), 1))
        jax.config.update("jax_enable_x64", False)  # as in a new worker
        assert evaluate_copy(payload, 1) == [1 + 1e-12]
    finally:
        jax.config.update("jax_enable_x64", was_enabled)
