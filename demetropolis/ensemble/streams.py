"""Random numbers by generation, so that a later generation's can be drawn in advance."""

import attrs
import numpy as np

from demetropolis.core.arrays import Rng


@attrs.frozen
class RandomStreams:
    """One independent stream for each generation and population.

    Attributes:
        key: Identifies the run.
    """

    key: int

    def create_generator(self, generation: int, rung: int) -> Rng:
        """Return a generator at the start of the stream of population `rung` in `generation`."""
        return np.random.default_rng([generation, rung, self.key])
