"""`NoiseModel`, the abstract base of the noise models."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from demetropolis.core.arrays import Array, Rng
from demetropolis.core.serialization import get_field_names

TIME_STEPS = "time_steps"  # the keyword by which a noise model requests each row's time step


class NoiseModel(ABC):
    """The distribution of one series of observations, given the simulated values.

    A subclass implements `compute_log_likelihood`. Each keyword of that method is a parameter,
    whose fixed value or prior is the attribute of the same name; `**parameters` receives all
    public attributes. The other methods are optional.

    Args:
        **arguments: Stored as attributes. A subclass may instead set them itself, or be a
            dataclass or an attrs class.

    Attributes:
        parameter_bounds: The open interval of valid values, by parameter. A prior is truncated to
            it, and a fixed value is checked against it.
        requires_positive_outputs: Whether negative simulated values are invalid.
        negative_output_tolerance: A simulated value up to this far below 0 is read as 0.

    Example:
        >>> class Cauchy(dm.noise.NoiseModel):
        ...     parameter_bounds = {"scale": (0, np.inf)}
        ...
        ...     def compute_log_likelihood(self, simulated, observed, scale):
        ...         return -np.log(np.pi * scale * (1 + ((observed - simulated) / scale) ** 2))
        >>> noise = Cauchy(scale=dm.Real(0, 10))
    """

    parameter_bounds: ClassVar[Mapping[str, tuple[float, float]]] = {}
    requires_positive_outputs: ClassVar[bool] = False
    negative_output_tolerance: ClassVar[float] = 0.0

    def __init__(self, **arguments: Any):
        vars(self).update(arguments)

    def __init_subclass__(cls, **keywords: Any):
        super().__init_subclass__(**keywords)
        # What a parent derives from its own likelihood does not hold for a replaced one.
        if "compute_log_likelihood" in vars(cls):
            for name in ("sum_log_likelihood", "is_elementwise", "draw_observations"):
                if name not in vars(cls):
                    setattr(cls, name, vars(NoiseModel)[name])

    @abstractmethod
    def compute_log_likelihood(self, simulated: Array, observed: Array, **parameters: Any) -> Array:
        """Return the normalized log likelihood of each observation, shape `(n, *shape)`.

        The terms must sum to the joint log likelihood. Those of missing observations are ignored.
        NaN in any other term makes the evaluation a failure.

        Args:
            simulated: The outputs at n points, shape `(n, *shape)`. Entries of missing
                observations are placeholders.
            observed: The observations, shape `shape`, with NaN for the missing ones.
            **parameters: Fixed values as they were given, and sampled ones with a leading axis of
                length n, so that they broadcast against `simulated`. A method that names the
                keyword `time_steps` gets each row's position on a regular grid, from the pandas
                index: increasing integers, shape `(shape[0],)`.
        """

    def draw_observations(self, simulated: Array, rng: Rng, **parameters: Any) -> Array:
        """Draw one observation for each entry of `simulated`, shape `(n, *shape)`."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot draw observations. Give it a method "
            "draw_observations(self, simulated, rng, **parameters)."
        )

    def sum_log_likelihood(self, simulated: Array, observed: Array, **parameters: Any) -> Array:
        """Return the joint log likelihood, shape `(n,)`. Override it only for speed."""
        terms = np.asarray(self.compute_log_likelihood(simulated, observed, **parameters))
        if terms.shape != simulated.shape:
            raise ValueError(
                f"{type(self).__name__}.compute_log_likelihood returned shape {terms.shape}, not "
                f"{simulated.shape}. Return one term for each entry of simulated."
            )
        if (is_missing := np.isnan(observed)).any():
            terms = np.where(is_missing, 0.0, terms)
        return np.asarray(terms.reshape(len(terms), observed.size).sum(axis=1))

    def compute_scale(self, simulated: Array, **parameters: Any) -> Array:
        """Return the typical error of an observation, broadcastable to `simulated`.

        It weights the outputs for an emulator, so it affects only efficiency. The default is the
        standard deviation of `simulated`.
        """
        return np.asarray(simulated.std() or 1.0)

    def is_elementwise(self) -> bool:
        """Whether each term depends only on its own entry of each argument.

        If so, the methods get flat arrays without the missing observations, which is faster.
        """
        return False

    def requires_time_steps(self) -> bool:
        """Whether the methods get `time_steps`: by default, if the likelihood names it."""
        return TIME_STEPS in inspect.signature(self.compute_log_likelihood).parameters

    def check_data(self, observed: Array, **fixed: Array) -> None:
        """Raise ValueError if the observations or the fixed parameters are invalid.

        Args:
            observed: The observations that are not missing, shape `(m,)`.
            **fixed: The fixed parameters in `parameter_bounds`, each of shape `()` or `(m,)`.
        """
        for name, value in fixed.items():
            lower, upper = self.parameter_bounds[name]
            is_valid = (value > lower) & (value < upper)
            check_values(name, value, is_valid, f"above {lower:g} and below {upper:g}")

    def get_arguments(self) -> dict[str, Any]:
        """Return the fixed value or prior of each parameter, in the order of their columns."""
        names = dict.fromkeys([*(get_field_names(type(self)) or ()), *vars(self)])
        attributes = {name: getattr(self, name) for name in names if not name.startswith("_")}
        keywords = list(inspect.signature(self.compute_log_likelihood).parameters.values())[2:]
        takes_any = any(keyword.kind is keyword.VAR_KEYWORD for keyword in keywords)
        arguments = attributes if takes_any else {}
        for keyword in keywords:
            if keyword.kind is keyword.VAR_KEYWORD or keyword.name == TIME_STEPS:
                continue
            if hasattr(self, keyword.name):
                arguments[keyword.name] = getattr(self, keyword.name)
            elif keyword.default is keyword.empty:
                raise TypeError(
                    f"{type(self).__name__}.compute_log_likelihood takes {keyword.name!r}, but the "
                    "noise model has no such attribute. Set it to a fixed value or a prior."
                )
        return arguments


def check_values(name: str, values: Array, is_valid: Array, requirement: str) -> None:
    """Raise ValueError with the first entry of `values` at which the mask `is_valid` is False."""
    if not np.all(is_valid):
        value = np.broadcast_to(values, np.shape(is_valid))[~np.asarray(is_valid)].flat[0]
        raise ValueError(f"{name} must be {requirement}; got {value:g}.")


def get_parameter(noise: NoiseModel, name: str, parameters: Mapping[str, Any]) -> Array:
    """Return `parameters[name]` as an array, or else the fixed value that `noise` holds."""
    value = parameters[name] if name in parameters else getattr(noise, name)
    try:
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} is {value!r}, not a number or an array. Pass its value as a keyword."
        ) from None
