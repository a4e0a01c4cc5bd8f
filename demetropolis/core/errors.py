"""The exceptions and warnings that a run can raise."""

from typing import Any


class ModelError(Exception):
    """The model raised at `point`, or returned something that is not a log density.

    `original` is the model's own exception, or the `ValueError` or `TypeError` that describes
    its output. It is an argument because `__cause__` does not survive pickling by a worker.
    """

    def __init__(self, message: str, point: Any, original: BaseException, bad_output: bool = False):
        super().__init__(message, point, original, bad_output)
        self.point = point
        self.original = original
        self.bad_output = bad_output

    def __str__(self) -> str:
        return str(self.args[0])


class SamplingError(RuntimeError):
    """A run ended early. Nothing is lost: pass `result` as `initial=` to resume.

    Attributes:
        point: Where the model failed, in the user's units; None if no one point is at fault.
        result: The run so far; None if the chains had not started.
    """

    def __init__(self, message: str, point: Any = None, result: Any = None):
        super().__init__(message)
        self.point = point
        self.result = result


class CheckpointError(SamplingError):
    """A checkpoint cannot be used or written. The file is as its last commit left it.

    Attributes:
        result: The run so far, if it had started; else None.
    """


class WorkerError(SamplingError):
    """A worker died, or could not be given the model."""


class OutOfBudget(BaseException):
    """Raised by `warmup.target` once warm-up has used its part of a run's budget.

    A stage that lets it propagate loses the work of that call. One that catches it can keep what it
    has found, and may continue evaluating until the whole run's budget is spent.
    """


class ImproperPosteriorError(Exception):
    """Raised by a stage to end the run, unconverged. The message names the parameters."""


class ConvergenceWarning(UserWarning):
    """The draws that a run returned cannot be trusted yet."""


class ModelWarning(UserWarning):
    """The model returned NaN or raised a listed exception, and those points were rejected."""
