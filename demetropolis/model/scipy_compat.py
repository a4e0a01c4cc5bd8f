"""All that depends on SciPy's internals: private base classes, and a pickling defect."""

import enum
import io
from typing import Any


class DistributionType(enum.Enum):
    """The kinds of object in scipy.stats that describe a distribution."""

    UNFROZEN = enum.auto()  # stats.norm, stats.Normal
    FROZEN_CONTINUOUS = enum.auto()  # stats.norm()
    FROZEN_DISCRETE = enum.auto()  # stats.poisson(1)
    RANDOM_VARIABLE_CONTINUOUS = enum.auto()  # stats.Normal()
    RANDOM_VARIABLE_DISCRETE = enum.auto()  # stats.Binomial(n=2, p=0.5)
    MULTIVARIATE_ELLIPTICAL = enum.auto()  # stats.multivariate_normal(), stats.multivariate_t()
    MULTIVARIATE_OTHER = enum.auto()  # stats.dirichlet([1, 1])


# The first match counts. By name: the classes are private, and importing scipy.stats is slow.
_KINDS_BY_BASE_CLASS = {
    "rv_generic": DistributionType.UNFROZEN,
    "multi_rv_generic": DistributionType.UNFROZEN,
    "multivariate_normal_frozen": DistributionType.MULTIVARIATE_ELLIPTICAL,
    "multivariate_t_frozen": DistributionType.MULTIVARIATE_ELLIPTICAL,
    "multi_rv_frozen": DistributionType.MULTIVARIATE_OTHER,
    "DiscreteDistribution": DistributionType.RANDOM_VARIABLE_DISCRETE,
    "_ProbabilityDistribution": DistributionType.RANDOM_VARIABLE_CONTINUOUS,
    "rv_discrete_frozen": DistributionType.FROZEN_DISCRETE,
    "rv_frozen": DistributionType.FROZEN_CONTINUOUS,
}


def classify_distribution(value: object) -> DistributionType | None:
    """The kind of scipy.stats distribution that `value` is; None if it is not one."""
    cls = value if isinstance(value, type) else type(value)
    bases = {c.__name__ for c in cls.__mro__ if str(c.__module__).startswith("scipy.stats")}
    kind = next((kind for name, kind in _KINDS_BY_BASE_CLASS.items() if name in bases), None)
    return DistributionType.UNFROZEN if kind is not None and value is cls else kind


def convert_to_frozen(variable: Any) -> Any:
    """The frozen equivalent of a normal or uniform random `variable`; None for any other."""
    from scipy import stats

    if type(variable) in (stats.Normal, type(stats.Normal())):  # the latter is a private subclass
        return stats.norm(variable.mu, variable.sigma)
    if type(variable) is stats.Uniform:
        return stats.uniform(variable.a, variable.b - variable.a)
    return None


def get_covariance_rank(distribution: Any) -> int:
    """The rank of the scale matrix of a frozen multivariate normal or t `distribution`."""
    is_normal = hasattr(distribution, "cov_object")
    return int((distribution.cov_object if is_normal else distribution.shape_info).rank)


def pickle_distribution(distribution: Any) -> bytes:
    """Pickle `distribution` with its parameters.

    SciPy 1.17 unpickles every `Normal` as a standard one, inside mixtures and truncations too.
    """
    import cloudpickle
    from scipy import stats

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if type(obj) is stats.Normal:
                return object.__new__, (stats.Normal,), vars(obj)
            return super().reducer_override(obj)

    file = io.BytesIO()
    Pickler(file).dump(distribution)
    return file.getvalue()
