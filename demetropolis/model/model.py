"""`Model`: the user's function together with its parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from demetropolis.core.arrays import Array, Rng
from demetropolis.model.batch_result import BatchResult
from demetropolis.model.calling import Caller
from demetropolis.model.conversion import to_plain_value
from demetropolis.model.declaration import check_function, read_parameters, read_reject
from demetropolis.model.labelled import order_by_labels
from demetropolis.model.layout import Layout
from demetropolis.model.priors import JointPrior


@attrs.frozen(init=False, eq=False)
class Model:
    """A log density to sample, and the parameters that it takes.

    Give one of `dimension`, `bounds` and `parameters`.

    Args:
        function: Returns the log density up to a constant, without the priors declared here, or
            `(log_density, {"name": value})` to record derived quantities. -inf and NaN reject a
            point. It is never called outside the bounds, or on a real bound.
        dimension: The length d of the vector that `function(x)` takes. A model has at most
            10,000 free values.
        bounds: A `(lower, upper)` pair for each element of x, with None for no bound; or one
            pair for all, beside `dimension`; or a `scipy.optimize.Bounds`.
        parameters: By name, a scipy.stats prior, a `Real`, an `Integer`, or a fixed value. One
            that looks like bounds or a distribution must be wrapped in `Fixed`. `function` is
            called with these as keywords, in this order.
        vectorized: Whether `function` takes n points at once and returns `(n,)` values. x is then
            `(n, d)`, and each free named parameter has a leading axis of length n.
        reject: Exceptions that reject a point instead of ending the run.

    Attributes:
        layout: The names, shapes and columns of the parameters.
        transformed: Whether unconstrained coordinates differ from natural ones, the user's units.
        has_prior: Whether `parameters` has any prior, or any element with two finite bounds.
        improper: The names in `parameters` whose prior is flat over an infinite range.
        plain: Whether there are no bounds, integers or priors at all.

    Example:
        >>> def log_likelihood(mu, sigma):
        ...     return -np.log(sigma) - 0.5 * ((1.3 - mu) / sigma) ** 2
        >>> model = dm.Model(log_likelihood, parameters={"mu": dm.Real(), "sigma": dm.Real(0, 5)})
    """

    function: Callable[..., Any]
    dimension: int
    bounds: Any = attrs.field(repr=False)
    parameters: dict[str, Any] | None = attrs.field(repr=False)
    vectorized: bool
    reject: tuple[type[Exception], ...]
    layout: Layout = attrs.field(init=False, repr=False)
    transformed: bool = attrs.field(init=False, repr=False)
    has_prior: bool = attrs.field(init=False, repr=False)
    improper: tuple[str, ...] = attrs.field(init=False, repr=False)
    plain: bool = attrs.field(init=False, repr=False)
    _prior: JointPrior = attrs.field(init=False, repr=False)
    _caller: Caller = attrs.field(init=False, repr=False)

    def __init__(
        self,
        function: Callable[..., Any],
        dimension: int | None = None,
        *,
        bounds: Any = None,
        parameters: Mapping[str, Any] | None = None,
        vectorized: bool = False,
        reject: type[Exception] | Sequence[type[Exception]] = (),
    ):
        layout, domains = read_parameters(dimension, bounds, parameters)
        check_function(function, parameters)
        if not isinstance(vectorized, bool | np.bool_):
            raise TypeError(f"vectorized must be True or False, not {vectorized!r}.")
        exceptions = read_reject(reject)
        prior = JointPrior(layout, domains)
        named = dict(zip(layout.names, domains, strict=True)) if layout.named else {}
        flat = {name: domain.two_sided for name, domain in named.items() if domain.prior is None}
        has_prior = len(flat) < len(named) or any(bounded.any() for bounded in flat.values())
        fields = {
            "function": function,
            "dimension": layout.dimension,
            "bounds": bounds,
            "parameters": None if parameters is None else dict(parameters),
            "vectorized": bool(vectorized),
            "reject": exceptions,
            "layout": layout,
            "transformed": not prior.transform.is_identity,
            "has_prior": has_prior,
            "improper": tuple(name for name, bounded in flat.items() if not bounded.all()),
            "plain": prior.transform.is_identity and not (has_prior or prior.has_bounds),
            "_prior": prior,
            "_caller": Caller(function, layout, parameters, exceptions),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def constrain(self, z: ArrayLike) -> tuple[Array, Array]:
        """Natural points and log Jacobians for unconstrained points `(..., d)`.

        Far out, a point may land on a bound or at infinity, where `log_prior` is -inf. If the
        model is not `transformed`, the points are z itself.
        """
        return self._prior.transform.constrain(self._read_points(z))

    def to_natural(self, z: ArrayLike) -> Array:
        """Unconstrained points `(..., d)` in the user's units."""
        return self.constrain(z)[0]

    def log_jacobian(self, z: ArrayLike) -> Array:
        """The log Jacobian of `to_natural` at `z`, `(..., d)`; it has shape `(...)`."""
        return self.constrain(z)[1]

    def to_unconstrained(self, x: ArrayLike, rng: Rng) -> Array:
        """The inverse of `to_natural`. Values outside the support or on a real bound become NaN.

        An integer is rounded, and its position in its cell is drawn from `rng`. A model without
        integers draws nothing.
        """
        return self._prior.transform.to_unconstrained(self._read_points(x), rng)

    def log_prior(self, x: ArrayLike) -> Array:
        """The log prior of natural points `(n, d)`: -inf wherever the function must not be called.

        Declared priors are normalized, as is the uniform prior between two bounds under
        `parameters`. Any other flat prior adds 0.
        """
        x = self._read_points(x)
        if x.ndim == 2:
            return self._prior.compute_log_density(x)
        return self._prior.compute_log_density(x.reshape(-1, self.dimension)).reshape(x.shape[:-1])

    def draw(self, rng: Rng, n: int) -> Array:
        """Draw natural points `(n, d)` from the priors, else the bounds, else a standard normal."""
        return self._prior.draw_points(rng, n)

    def call(self, x: Array) -> BatchResult:
        """Call the function on a float array of natural points `(n, d)`. No prior is added.

        Raises:
            ModelError: The function returned bad output, or raised something not in `reject`.
        """
        return self._caller.call_vectorized(x) if self.vectorized else self._caller.call_scalar(x)

    def _read_points(self, points: ArrayLike) -> Array:
        if type(points) is not np.ndarray or points.dtype.names:
            points = to_plain_value(order_by_labels(points, self.layout), "points")
        return self.layout.check_points(np.asarray(points, dtype=float))


def move_off_bounds(model: Model, x: Array, fraction: float) -> Array:
    """Move the values of `x` that equal a bound of `model`; see `Transform.move_off_bounds`."""
    return model._prior.transform.move_off_bounds(x, fraction)
