"""The settings of an ensemble: its sampler, donors, tempering and warm-up stages."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import attrs

from demetropolis.core.sampler import Sampler
from demetropolis.core.stage import Population, WarmupStage
from demetropolis.core.validation import (
    check_count,
    check_instance,
    validate_count,
    validate_flag,
    validate_instance,
)
from demetropolis.ensemble.archive import Archive

if TYPE_CHECKING:
    from demetropolis.ensemble.tempering import Tempering

Populations = tuple[Population, ...]

_DEFAULT_CHAINS = 4  # the minimum that Vehtari et al. (2021) recommend for R-hat
_MIN_DEFAULT_LIVE_CHAINS = 8  # empirical


def _is_tempering(value: Any) -> bool:
    from demetropolis.ensemble.tempering import Tempering  # which imports this module

    return isinstance(value, Tempering)


def _check_tempering(instance: Any, field: Any, value: Any) -> None:
    if value is None or _is_tempering(value):
        return
    hint = "; a warm-up stage goes in stages=[...]" if isinstance(value, WarmupStage) else ""
    raise TypeError(
        "Ensemble: tempering must be None, dm.Tempering(), or one with its temperatures, such as "
        f"dm.Tempering([1, 3, 9]); got {value!r}{hint}"
    )


def _to_stages(stages: Any) -> tuple[WarmupStage, ...]:
    stages = list(stages) if isinstance(stages, Iterable) else [stages]
    for index, stage in enumerate(stages):
        if _is_tempering(stage):
            raise TypeError(f"Ensemble: stages[{index}] is not a stage; pass it as tempering=")
        check_instance(f"Ensemble: stages[{index}]", stage, WarmupStage)
    return tuple(stages)


@attrs.frozen
class Ensemble:
    """A sampler, with where its donors come from and what happens during warm-up.

    Args:
        sampler: The transition of the chains.
        archive: Where donors come from. None takes them from the live chains, which then move in
            two halves, each with the other as its donors.
        tempering: Hotter chains that swap with the cold ones: `Tempering()`.
        stages: What happens during warm-up only, in this order.
        n_chains: The number of chains, unless `sample` is told otherwise. By default 4, or twice
            the dimension for live donors.
        keep_adapting: Continue updating adaptive states after warm-up. The chain is then valid only
            if the adaptation diminishes.
        preset: The function that built it, if a preset did. A run then resumes with its stored
            settings even if the preset's defaults have changed since.
    """

    sampler: Sampler = attrs.field(validator=validate_instance(Sampler))
    archive: Archive | None = attrs.field(
        default=Archive(), validator=validate_instance(Archive, optional=True)
    )
    tempering: "Tempering | None" = attrs.field(default=None, validator=_check_tempering)
    stages: tuple[WarmupStage, ...] = attrs.field(default=(), converter=_to_stages)
    n_chains: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(validate_count())
    )
    keep_adapting: bool = attrs.field(default=False, validator=validate_flag)
    preset: "Callable[[], Ensemble] | None" = attrs.field(
        default=None, kw_only=True, eq=False, repr=False
    )

    @property
    def live(self) -> bool:
        """Whether chains are each other's donors."""
        return self.archive is None and self.sampler.n_donors > 0

    def count_chains(self, asked: int | None, dimension: int) -> int:
        """Return the number of chains: `asked`, or the default if None. Raise if too few mix."""
        # With d + 2 chains or fewer, differences in halves keep a volume fixed.
        min_chains = max(dimension + 3, 2 * self.sampler.n_donors) if self.live else 1
        default = max(2 * dimension, min_chains, _MIN_DEFAULT_LIVE_CHAINS)
        default = default if self.live else _DEFAULT_CHAINS
        n_chains = check_count("n_chains", (self.n_chains or default) if asked is None else asked)
        if n_chains < min_chains:
            raise ValueError(
                f"n_chains: {n_chains} chains are too few to be each other's donors, with "
                f"{dimension} parameters and {self.sampler.n_donors} donors per move; use at least "
                f"{min_chains} (better {default}), or a sampler with an archive, such as "
                "dm.demc_zs()"
            )
        return n_chains
