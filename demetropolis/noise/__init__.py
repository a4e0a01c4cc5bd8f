"""Noise models: the distribution of the observations, given a simulator's outputs.

Each argument of a noise model is a fixed value or a prior. See `SimulatorModel`.
"""

from demetropolis.noise.base import NoiseModel
from demetropolis.noise.continuous import Gaussian, Laplace, LogNormal, StudentT
from demetropolis.noise.counts import NegativeBinomial, Poisson

__all__ = [
    "Gaussian",
    "Laplace",
    "LogNormal",
    "NegativeBinomial",
    "NoiseModel",
    "Poisson",
    "StudentT",
]
