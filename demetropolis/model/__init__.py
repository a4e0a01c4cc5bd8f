"""Models as users state them: a function, and its parameters with their bounds and priors."""

from demetropolis.model.batch_result import BatchResult
from demetropolis.model.fixed import Fixed
from demetropolis.model.layout import Layout
from demetropolis.model.model import Model
from demetropolis.model.parameters import Integer, Real
from demetropolis.model.simulator import SimulatorModel

__all__ = ["BatchResult", "Fixed", "Integer", "Layout", "Model", "Real", "SimulatorModel"]
