"""`SimulatorModel`: a simulator, its observations and their noise model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.model.batch_result import BatchResult
from demetropolis.model.declaration import check_function, read_parameters
from demetropolis.model.layout import Layout
from demetropolis.model.likelihood import Likelihood, build_likelihood
from demetropolis.model.model import Model
from demetropolis.model.series_record import SeriesRecord
from demetropolis.model.simulator_calling import SimulatorCaller, split_derived
from demetropolis.noise import NoiseModel


@attrs.frozen(init=False, eq=False)
class SimulatorModel(Model):  # type: ignore[override]  # of the unused `__attrs_init__`
    """A `Model` whose likelihood follows from a simulator, observations and a noise model.

    Args:
        simulate: Takes `parameters` as keywords, and returns outputs in the form of `observed`,
            or `(outputs, {"name": value})` to record derived quantities. NaN in an output that is
            observed makes the call a failure, which rejects the point.
        parameters: The simulator's parameters, as for `Model`.
        observed: An array, a pandas Series or DataFrame, or a dict of them by series. NaN and
            masked entries are missing. A DataFrame is one series, unless `noise` is a dict.
        noise: A noise model from `dm.noise`, or a dict of them by the keys of `observed`. Each
            argument with a prior is sampled: as `noise_sd`, or as `discharge_sd` for the key
            "discharge". Every series has its own noise parameters.
        vectorized: Whether `simulate` takes n points at once, and returns each series with a
            leading axis of length n.
        reject: Exceptions of `simulate` that reject a point instead of ending the run.

    Attributes:
        n_inputs: The number of columns of a point that the simulator takes. They come first, and
            the noise parameters follow.
        likelihood: The log likelihood as a batched function of outputs and noise parameters.
        function: The log likelihood as a function of all parameters, noise parameters included.

    Example:
        >>> times = np.arange(4.0)
        >>> model = dm.SimulatorModel(
        ...     lambda rate: np.exp(-rate * times),
        ...     parameters={"rate": dm.Real(0, 5)},
        ...     observed=[1.02, 0.58, np.nan, 0.25],
        ...     noise=dm.noise.Gaussian(sd=dm.Real(0, 1)),
        ... )
        >>> model.layout.names
        ('rate', 'noise_sd')
    """

    simulate: Callable[..., Any]
    observed: Any = attrs.field(repr=False)
    noise: NoiseModel | Mapping[str, NoiseModel] = attrs.field(repr=False)
    n_inputs: int = attrs.field(init=False, repr=False)
    likelihood: Likelihood = attrs.field(init=False, repr=False)
    _caller: SimulatorCaller = attrs.field(init=False, repr=False)

    def __init__(
        self,
        simulate: Callable[..., Any],
        *,
        parameters: Mapping[str, Any],
        observed: Any,
        noise: NoiseModel | Mapping[str, NoiseModel],
        vectorized: bool = False,
        reject: type[Exception] | Sequence[type[Exception]] = (),
    ):
        if not callable(simulate):
            raise TypeError(f"simulate must be a callable that returns outputs, not {simulate!r}.")
        input_layout, _ = read_parameters(None, None, {} if parameters is None else parameters)
        check_function(simulate, parameters)
        likelihood, noise_parameters = build_likelihood(observed, noise)
        for name in noise_parameters.keys() & parameters.keys():
            raise ValueError(
                f"parameters has {name!r}, which is the name of a noise parameter. Rename it."
            )
        noise_names = tuple(noise_parameters)
        function = _LogLikelihood(
            simulate, likelihood, input_layout.names[0], noise_names, vectorized
        )
        Model.__init__(
            self,
            function,
            parameters={**parameters, **noise_parameters},
            vectorized=vectorized,
            reject=reject,
        )
        # The caller needs no copy of the fixed arrays, which would be sent to every worker.
        fixed_names = (*input_layout.fixed, *input_layout.other_fixed)
        columns = Layout(
            input_layout.names, input_layout.shapes, input_layout.integer, other_fixed=fixed_names
        )
        records = tuple(map(SeriesRecord.from_likelihood, likelihood.parts))
        fields = {
            "layout": attrs.evolve(self.layout, observations=records),
            "simulate": simulate,
            "observed": observed,
            "noise": noise,
            "n_inputs": input_layout.dimension,
            "likelihood": likelihood,
            "_caller": SimulatorCaller(
                simulate, columns, parameters, self.reject, likelihood, noise_names
            ),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def evaluate_outputs(self, x: Array, outputs: Array) -> BatchResult:
        """Like `call(x)`, but from known `outputs`, `(n, m)`, and without derived quantities."""
        return self._caller.evaluate_outputs(x, outputs)


@attrs.frozen(eq=False)
class _LogLikelihood:
    """The function of the equivalent `Model`."""

    simulate: Callable[..., Any]
    likelihood: Likelihood = attrs.field(repr=False)
    input_name: str  # of any free input, whose length is the size of a vectorized batch
    noise_names: tuple[str, ...]
    vectorized: bool

    def __call__(self, /, **keywords: Any) -> Any:
        noise = [np.asarray(keywords.pop(name), float) for name in self.noise_names]
        returned, derived = split_derived(self.simulate(**keywords))
        n = len(keywords[self.input_name]) if self.vectorized else None
        outputs = self.likelihood.flatten_outputs(returned, n)
        columns = [value.reshape(len(outputs), -1) for value in noise]
        values = self.likelihood.compute_log_likelihood(
            outputs, np.hstack([outputs[:, :0], *columns])
        )
        value = values if self.vectorized else values.item()
        return (value, derived) if derived else value
