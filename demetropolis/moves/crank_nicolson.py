"""Local steps that follow a fitted density."""

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.proposal import Proposed
from demetropolis.core.validation import validate_range
from demetropolis.density.student_mixture import Shape
from demetropolis.moves.fitted import FittedProposal

# The default step size is SCALE / sqrt(d), and at most MAX; empirical.
_DEFAULT_STEP_SCALE, _MAX_DEFAULT_STEP = 1.5, 0.7


@attrs.frozen
class CrankNicolson(FittedProposal):
    """The t-preconditioned Crank-Nicolson move (Grumitt, Karamanis and Seljak 2024).

    It mixes a chain's standardised point with new noise, so that the fitted density would
    accept every step. It works where the fit is too inaccurate for `Independence`.

    Args:
        shape: The density; see `fit_shape`. By default it is fitted during warm-up.
        size: The typical weight of the new noise, up to 1. Each step draws its own, from half to
            twice this. By default `1.5 / sqrt(d)`, until `Rounds` tunes it.
    """

    size: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(validate_range(0, 1))
    )

    def size_for(self, d: int) -> float:
        """Return the typical step size in `d` dimensions."""
        return self.size or min(_DEFAULT_STEP_SCALE / d**0.5, _MAX_DEFAULT_STEP)

    def propose_from(self, shape: Shape, x: Array, rng: Rng) -> Proposed:
        n, d = x.shape
        step_sizes = np.minimum(self.size_for(d) * 2 ** rng.uniform(-1, 1, (n, 1)), 1.0)
        points, current_log_density = shape.nudge(x, step_sizes, rng)
        return points, current_log_density - shape.log_density(points)
