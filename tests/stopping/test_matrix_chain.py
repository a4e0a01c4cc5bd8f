"""The measures and the move of examples/matrix_chain.py."""

import numpy as np


def test_measures_match_their_definitions(example):
    m = np.random.default_rng(0).integers(0, 50, (30, 10)).astype(float)
    m[4] = 7  # a constant row has no correlations
    expected = np.outer(m.sum(1), m.sum(0)) / m.sum()
    definitions = [
        m.std(ddof=1),
        (m.std(1, ddof=1) / m.mean(1)).mean(),
        (m.std(0, ddof=1) / m.mean(0)).mean(),
        np.corrcoef(np.delete(m, 4, 0))[np.triu_indices(29, 1)].mean(),
        np.corrcoef(m.T)[np.triu_indices(10, 1)].mean(),
        ((m - expected) ** 2 / expected).sum(),
    ]
    measures = example("matrix_chain")["MEASURES"].values()
    np.testing.assert_allclose([measure(m.ravel()) for measure in measures], definitions)


def test_walk_keeps_margins_and_integer_entries(example):
    matrices = example("matrix_chain")["run_walk"](0, steps=2000).draws.reshape(-1, 30, 10)
    for axis in (1, 2):
        assert np.ptp(matrices.sum(axis), axis=0).max() == 0
    assert (matrices % 1 == 0).all()
    assert matrices.min() == 0
    assert (matrices[0] != matrices[-1]).mean() > 0.9
