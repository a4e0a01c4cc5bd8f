"""Writes the checkpoints in distant-bounds/. Run it with the first release on PYTHONPATH."""

from pathlib import Path

import numpy as np

import demetropolis as dm

FIXTURE_DIRECTORY = Path(__file__).with_name("distant-bounds")
MEAN = 3.0
BOUNDS = {"two_sided": [(-1e20, 1e20), (0, 1e300)], "one_sided": [(-1e10, None), (None, None)]}


def build_arguments(name, bounds=None):
    model = dm.Model(lambda x: -0.5 * np.sum((x - MEAN) ** 2) * 4, bounds=bounds or BOUNDS[name])
    initial = np.random.default_rng(0).normal(MEAN, 0.5, (40, 2))
    sampler = dm.DifferentialEvolution()
    return {"model": model, "sampler": sampler, "initial": initial, "n_chains": 8, "warmup": 30}


if __name__ == "__main__":
    for name in BOUNDS:
        if not (path := FIXTURE_DIRECTORY / f"{name}.db").exists():
            dm.sample(**build_arguments(name), until=20, rng=1, checkpoint=path)
