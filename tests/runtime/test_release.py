import gc
import weakref

import numpy as np
import pytest

import demetropolis as dm


@pytest.mark.filterwarnings("ignore::demetropolis.ConvergenceWarning")
@pytest.mark.parametrize("watched", [False, True])
def test_dropping_a_result_frees_its_draws_at_once(watched, tmp_path):
    model = dm.Model(lambda x: -0.5 * np.vecdot(x, x), 2, vectorized=True)
    options = {"checkpoint": tmp_path / "run.db", "progress": True} if watched else {}
    gc.disable()
    try:
        result = dm.sample(model, dm.dream(search=None), 50, warmup=50, rng=1, **options)
        memory = weakref.ref(result.draws.base)
        assert memory() is not None
        del result
        assert memory() is None
    finally:
        gc.enable()
