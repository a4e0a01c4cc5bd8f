"""`sample` and `steps`: the loop, and nothing else."""

import weakref
from collections.abc import Callable, Generator
from typing import Any, Self

import numpy as np

from demetropolis import presets
from demetropolis.core.criterion import StopCause, StoppingCriterion
from demetropolis.core.errors import ModelError, SamplingError
from demetropolis.core.run import Run
from demetropolis.core.sampler import Sampler
from demetropolis.ensemble.ensemble import Ensemble
from demetropolis.model import Model
from demetropolis.output.build import build_driver_result, warn_about_result
from demetropolis.output.result import Result
from demetropolis.resume import inherit_arguments, reconcile_result
from demetropolis.runtime.budget import TimeLimitExceeded
from demetropolis.runtime.config import build_run_config
from demetropolis.runtime.initial_state import create_initial_snapshot
from demetropolis.session import Session

Rule = int | StoppingCriterion | Callable[[Run], bool] | None


def _run_loop(session: Session) -> Generator[Run, None, None]:
    """Yield the run after each generation. Errors of the model get the result so far."""
    try:
        with session.open_run() as driver:
            driver.initialize_run()
            while True:
                driver.update_phase()
                if driver.check_stopping():
                    return
                driver.advance_generation()
                yield driver.run
    except TimeLimitExceeded:
        if not session.started:
            raise SamplingError(
                "The time limit in until passed before the chains' starting points were "
                "evaluated. If the model can hang, pass timeout= in seconds per evaluation."
            ) from None
    except ModelError as error:
        if error.bad_output and not session.started:
            raise type(error.original)(str(error)) from None
        result = None
        if session.started:
            result = build_driver_result(session.driver, "the model failed", StopCause.ERROR)
        raise SamplingError(str(error), error.point, result) from error.original
    except SamplingError as error:
        if error.result is None:
            _attach_result(error, session)
        raise


def _attach_result(error: Exception, session: Session) -> None:
    """Set `error.result` to the run so far, if it has started."""
    if session.started:
        reason = f"{type(error).__name__} was raised"
        vars(error)["result"] = build_driver_result(session.driver, reason, StopCause.ERROR)
        error.add_note("The run so far is this exception's `result` attribute.")


class Steps:
    """An iterator over the generations of a run. `result()` gives the run so far at any time.

    Its workers and its checkpoint are released when the run ends, by `close()`, at the end of a
    `with` block, or when it is dropped.
    """

    def __init__(self, session: Session):
        self._session, self._loop = session, _run_loop(session)
        weakref.finalize(self, self._loop.close)  # at the interpreter's exit too

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Run:
        return next(self._loop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def started(self) -> bool:
        """Whether the chains have their starting points, and so there is a result."""
        return self._session.started

    def result(self, unfinished: str = "the run has not ended") -> Result:
        """The run so far. `unfinished` is its stop reason if no rule has ended it."""
        if not self.started:
            raise RuntimeError("the run has not started: iterate over it first")
        return build_driver_result(self._session.driver, unfinished, StopCause.UNFINISHED)

    def close(self) -> None:
        """Ends the run early, and releases its workers and its checkpoint."""
        self._loop.close()


def steps(
    model: Model,
    sampler: Sampler | Ensemble | None = None,
    until: Rule = None,
    *,
    warmup: Rule = None,
    n_chains: int | None = None,
    thin: int = 1,
    initial: Any = None,
    rng: Any = None,
    workers: Any = None,
    timeout: float | None = None,
    checkpoint: Any = None,
    progress: bool | None = None,
    keep_warmup: bool = False,
) -> Steps:
    """The run that `sample` makes, as an iterator that yields a `Run` after each generation."""
    arguments = {
        "sampler": sampler,
        "until": until,
        "warmup": warmup,
        "n_chains": n_chains,
        "thin": thin,
        "initial": initial,
        "keep_warmup": keep_warmup,
    }
    if isinstance(initial, Result):
        arguments = inherit_arguments(initial, arguments)
    config = build_run_config(model, **arguments, default_sampler=presets.select_default)
    if isinstance(initial, Result):
        generator, (config, snapshot) = None, reconcile_result(initial, config)
    else:
        generator = np.random.default_rng(rng)
        snapshot = create_initial_snapshot(config, generator)
    session = Session(
        config, snapshot, generator, workers=workers, timeout=timeout, checkpoint=checkpoint,
        progress=progress, is_seeded=isinstance(initial, Result) or rng is not None,
    )  # fmt: skip
    return Steps(session)


def sample(
    model: Model,
    sampler: Sampler | Ensemble | None = None,
    until: Rule = None,
    *,
    warmup: Rule = None,
    n_chains: int | None = None,
    thin: int = 1,
    initial: Any = None,
    rng: Any = None,
    workers: Any = None,
    timeout: float | None = None,
    checkpoint: Any = None,
    callback: Callable[[Run], Any] | None = None,
    progress: bool | None = None,
    keep_warmup: bool = False,
) -> Result:
    """Draws from a model's posterior.

    Args:
        model: The log density and its parameters.
        sampler: A preset, an `Ensemble`, or a bare sampler, which gets the default `Ensemble`.
            By default `auto()`, `emulated()` for a `SimulatorModel`, or the stored sampler of a
            run that resumes.
        until: What ends the run: a number of draws per chain, a stopping rule, or a function of the
            run. By default `Converged()`.
        warmup: What ends warm-up: a number of generations, a rule, or a function of the run.
            By default it lasts as long as the sampler needs.
        n_chains: By default the number of rows in `initial`, else the sampler's own choice.
        thin: Record every `thin`-th generation, in warm-up too.
        initial: An `(n, d)` array, one point, a dict by name, or a function `(rng, n) -> (n, d)`,
            in the user's units. By default the priors, else the bounds, else a standard normal.
            Labelled points (a dict, Series or DataFrame) are matched by name. Rows beyond
            `n_chains` seed the archive. An earlier `Result` resumes with its own generator and
            sampler, and `until` is then the total.
        rng: A seed, or anything else that `numpy.random.default_rng` takes.
        workers: A number of processes (-1 for all cores), an `Executor`, or a dask `Client`.
        timeout: Seconds after which an evaluation is stopped and its point rejected. Without
            `workers`, the model then runs in one worker process.
        checkpoint: A file to save the run in. If it holds this run, the run resumes from there.
        callback: Called with the `Run` after each generation.
        progress: Whether to show a progress bar. By default in a terminal or a notebook;
            elsewhere a run that lasts a minute writes status lines to stderr. False shows neither.
        keep_warmup: Return the warm-up draws too, as `result.warmup`.

    Returns:
        The draws and how the run went. After Ctrl-C, the draws so far.

    Raises:
        SamplingError: The model raised, or a worker died. The error carries the result so far.
        CheckpointError: The checkpoint holds another run, is in use, or cannot be written.
    """
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the run; got {callback!r}")
    generations = steps(
        model, sampler, until, warmup=warmup, n_chains=n_chains, thin=thin, initial=initial,
        rng=rng, workers=workers, timeout=timeout, checkpoint=checkpoint, progress=progress,
        keep_warmup=keep_warmup,
    )  # fmt: skip
    session = generations._session
    try:
        with generations:
            for run in generations:
                if callback is not None:
                    callback(run)
        result = generations.result()
    except KeyboardInterrupt:
        if not generations.started:
            raise
        result = build_driver_result(session.driver, "interrupted", StopCause.INTERRUPTED)
    except Exception as error:
        # The user's own move, rule or callback may fail after days of work.
        if not hasattr(error, "result"):
            _attach_result(error, session)
        raise
    warn_about_result(result, stacklevel=2)
    return result
