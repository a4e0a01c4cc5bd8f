"""The snooker move."""

from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.donors import Donors
from demetropolis.core.proposal import Proposed
from demetropolis.moves.differential_evolution import DifferenceMove
from demetropolis.moves.hyperparameters import (
    Setting,
    draw_setting,
    tabulate_uniform,
    to_positive_setting,
)


def _to_gamma(value: Any) -> Setting:
    return to_positive_setting("gamma", value)


@attrs.frozen
class Snooker(DifferenceMove):
    """Moves along the line to one donor, by two others' difference (ter Braak and Vrugt 2008).

    The difference is projected in units of the donors' standard deviation, so that the parameters'
    units do not matter. There is no jitter: the Hastings ratio holds only on the line.

    Args:
        gamma: The multiple of the projected difference. By default uniform on (1.2, 2.2).
    """

    gamma: Setting = attrs.field(default=tabulate_uniform(1.2, 2.2), converter=_to_gamma)

    n_donors = 3

    def propose(self, x: Array, donors: Donors, rng: Rng) -> Proposed:
        n, d = x.shape
        anchor, first, second = donors.pick(3)
        line = x - anchor
        # A chain equal to its anchor has no line: its NaN is rejected without an evaluation.
        with np.errstate(all="ignore"):
            sd = donors.spread
            weighted = line / np.where(sd > 0, sd * sd, np.inf)
            projection = np.vecdot(first - second, weighted) / np.vecdot(line, weighted)
            projection = projection[:, None] * draw_setting(self.gamma, rng, n)
            return x + projection * line, (d - 1) * np.log(np.abs(1 + projection[:, 0]))
