"""The arguments of a run, validated and with its defaults filled in."""

from collections.abc import Callable
from typing import Any

import attrs

from demetropolis.core.criterion import AnyOf, StoppingCriterion
from demetropolis.core.run import Run
from demetropolis.core.sampler import Sampler
from demetropolis.core.validation import check_count, check_instance
from demetropolis.ensemble.ensemble import Ensemble
from demetropolis.ensemble.initialization import Initializer
from demetropolis.model import Model
from demetropolis.stopping.converged import Converged
from demetropolis.stopping.monitor import DefaultLimit, add_default_limit, to_rule
from demetropolis.stopping.settled import Settled


@attrs.frozen(eq=False)
class RunConfig:
    """The settings of a run. Most attributes are the validated arguments of `sample`.

    Attributes:
        warmup: None for the default warm-up.
        is_sampler_omitted: Whether `ensemble` is the default for a missing `sampler`. A resumed
            run then keeps its stored one.
        has_default_chain_count: Whether the user left `n_chains` to a default. A resumed run
            then keeps its stored count.
    """

    model: Model
    ensemble: Ensemble
    until: StoppingCriterion
    warmup: StoppingCriterion | None
    n_chains: int
    thin: int
    keep_warmup: bool
    starts: Initializer
    is_sampler_omitted: bool = False
    has_default_chain_count: bool = False

    @property
    def provisional(self) -> bool:
        """Whether a stage may reopen warm-up."""
        return self.warmup is None and self.until.statistical

    @property
    def sampling_rule(self) -> StoppingCriterion:
        """The rule that ends sampling."""
        return add_default_limit(self.until, self.model.dimension, self.n_chains)

    @property
    def warmup_rule(self) -> StoppingCriterion:
        """The rule that ends warm-up, unless a stage does."""
        rule = Settled() if self.warmup is None else self.warmup
        return add_default_limit(rule, self.model.dimension, self.n_chains, share=0.5)


def has_reached_default_limit(rule: StoppingCriterion, run: Run) -> bool:
    """Return True if `rule` has a default limit, and `run` has reached it."""
    members = rule.members if isinstance(rule, AnyOf) else ()
    return any(isinstance(member, DefaultLimit) and member.should_stop(run) for member in members)


def build_run_config(
    model: Any,
    sampler: Any,
    until: Any,
    warmup: Any,
    n_chains: Any,
    thin: Any,
    initial: Any,
    keep_warmup: bool,
    default_sampler: Callable[[Model], Ensemble],
) -> RunConfig:
    """Validate these arguments of `sample`, and return them with their defaults filled in."""
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a dm.Model, such as dm.Model(log_density, dimension=3); got {model!r}"
        )
    if is_sampler_omitted := sampler is None:
        sampler = default_sampler(model)
    if isinstance(sampler, int | StoppingCriterion):
        raise TypeError(f"the second argument is the sampler; did you mean until={sampler!r}?")
    if not isinstance(sampler, Ensemble):
        check_instance("sampler", sampler, Sampler)
        sampler = Ensemble(sampler)
    starts = Initializer(model, initial)
    n_chains = starts.n_given_points if n_chains is None else n_chains
    preset_chain_count = None if sampler.preset is None else sampler.preset().n_chains
    return RunConfig(
        model,
        sampler,
        Converged() if until is None else to_rule("until", until),
        None if warmup is None else to_rule("warmup", warmup),
        sampler.count_chains(n_chains, model.dimension),
        check_count("thin", thin),
        bool(keep_warmup),
        starts,
        is_sampler_omitted,
        has_default_chain_count=n_chains is None and sampler.n_chains == preset_chain_count,
    )
