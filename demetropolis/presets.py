"""Ready-made ensembles, built from public parts only.

Each takes `search`: the `Scout` that finds the starting points and the first archive, and audits
the draws. None leaves it out.

Each passes itself as `preset`, and can be called without arguments. A checkpoint stores that call's
settings, to tell the user's choices from defaults that a later release may change.
"""

from demetropolis.core.stage import WarmupStage
from demetropolis.core.validation import check_instance
from demetropolis.ensemble.archive import Archive
from demetropolis.ensemble.ensemble import Ensemble
from demetropolis.model import Model
from demetropolis.model.simulator import SimulatorModel
from demetropolis.moves.crank_nicolson import CrankNicolson
from demetropolis.moves.differential_evolution import DifferentialEvolution
from demetropolis.moves.emulated_independence import EmulatedIndependence
from demetropolis.moves.independence import Independence
from demetropolis.moves.multiple_try import MultipleTry
from demetropolis.moves.scheme import Scheme
from demetropolis.moves.snooker import Snooker
from demetropolis.moves.subspace import Subspace
from demetropolis.warmup.adaptation import Rounds
from demetropolis.warmup.emulation import Emulation
from demetropolis.warmup.mode_search import Scout
from demetropolis.warmup.outliers import OutlierCheck

_DEFAULT_SEARCH, _DEFAULT_EMULATION = Scout(), Emulation()


def _build_search_stages(search: Scout | None) -> list[WarmupStage]:
    if search is None:
        return []
    check_instance("search", search, Scout)
    return [search]


def demc(*, search: Scout | None = _DEFAULT_SEARCH) -> Ensemble:
    """DE-MC (ter Braak 2006): differences of the live chains, twice as many as parameters."""
    return Ensemble(
        DifferentialEvolution(), archive=None, stages=_build_search_stages(search), preset=demc
    )


def demc_zs(*, search: Scout | None = _DEFAULT_SEARCH) -> Ensemble:
    """DE-MCzs (ter Braak and Vrugt 2008): 3 chains, a growing archive, and 10% snooker moves."""
    scheme = Scheme([DifferentialEvolution(), Snooker()], weights=[0.9, 0.1])
    return Ensemble(
        scheme, Archive(grow=True), stages=_build_search_stages(search), n_chains=3, preset=demc_zs
    )


def dream(*, search: Scout | None = _DEFAULT_SEARCH) -> Ensemble:
    """DREAM (Vrugt et al. 2009): several pairs of live chains, on subsets of the parameters."""
    return Ensemble(
        Subspace(),
        archive=None,
        stages=[*_build_search_stages(search), OutlierCheck()],
        preset=dream,
    )


def dream_zs(*, search: Scout | None = _DEFAULT_SEARCH) -> Ensemble:
    """DREAM(ZS) (Laloy and Vrugt 2012): DREAM on 3 chains, a growing archive, and snooker moves."""
    scheme = Scheme([Subspace(), Snooker()], weights=[0.9, 0.1])
    return Ensemble(
        scheme, Archive(grow=True), stages=_build_search_stages(search), n_chains=3, preset=dream_zs
    )


def mt_dream_zs(tries: int = 5, *, search: Scout | None = _DEFAULT_SEARCH) -> Ensemble:
    """MT-DREAM(ZS) (Laloy and Vrugt 2012): DREAM(ZS) on one pair, with several tries per step."""
    scheme = Scheme([Subspace(pairs=1), Snooker()], weights=[0.9, 0.1])
    return Ensemble(
        MultipleTry(scheme, tries),
        Archive(grow=True),
        stages=_build_search_stages(search),
        n_chains=3,
        preset=mt_dream_zs,
    )


def auto(*, search: Scout | None = _DEFAULT_SEARCH) -> Ensemble:
    """The default sampler: a mode search, then windowed adaptation of fitted and DE moves."""
    moves = [Independence(), CrankNicolson(), DifferentialEvolution()]
    return Ensemble(
        Scheme(moves, weights=[0.85, 0.1, 0.05]),
        stages=[*_build_search_stages(search), Rounds(scout=search)],
        n_chains=4,
        preset=auto,
    )


def emulated(*, search: Scout | None = _DEFAULT_EMULATION) -> Ensemble:
    """The default for a `SimulatorModel`: `auto`, with proposals that an emulator selects."""
    moves = [EmulatedIndependence(), CrankNicolson(), DifferentialEvolution()]
    return Ensemble(
        Scheme(moves, weights=[0.85, 0.1, 0.05]),
        stages=[*_build_search_stages(search), Rounds(scout=search)],
        n_chains=4,
        preset=emulated,
    )


def select_default(model: Model) -> Ensemble:
    """Return the sampler for a run of `model` that names none."""
    return emulated() if isinstance(model, SimulatorModel) else auto()
