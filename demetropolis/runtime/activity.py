"""Samples what a run is doing, as a sampling profiler does, at no cost to an evaluation."""

import collections
import sys
import traceback
from collections.abc import Hashable
from types import CodeType, FrameType
from typing import NamedTuple

from demetropolis.ensemble.stages import StageRunner
from demetropolis.evaluation.backend import Dispatcher
from demetropolis.evaluation.tasks import WorkerBackend
from demetropolis.runtime.status import format_duration

SAMPLE_INTERVAL_SECONDS = 0.5
_N_UTILIZATION_SAMPLES = 120  # one minute
# These values are empirical. An evaluation is overdue after both of the first two.
_MIN_OVERDUE_SECONDS = 60.0
_OVERDUE_FACTOR = 10  # times the duration of the slowest recent evaluations
_FIRST_EVALUATION_SECONDS = 600.0  # replaces both until an evaluation has finished


class _RunningCall(NamedTuple):
    """A call of the model: its number of points, and where it is, as the end of a sentence."""

    n_points: int
    location: str


class ActivitySampler:
    """Measures the utilization of the workers, and finds overdue evaluations.

    It only reads, so `take_sample` may run in any thread.

    Args:
        dispatcher: Runs the evaluations.

    Attributes:
        worker_count: The number of workers, which the driver's thread keeps up to date.
        utilization: The mean fraction of busy workers in recent samples; None without workers.
    """

    def __init__(self, dispatcher: Dispatcher):
        self._dispatcher = dispatcher
        self.worker_count = 1
        self.utilization: float | None = None
        self._busy_fractions: collections.deque[float] = collections.deque(
            maxlen=_N_UTILIZATION_SAMPLES
        )
        # By running call: when it was first sampled, and its duration when it was last reported.
        self._start_times: dict[Hashable, float] = {}
        self._reported_seconds: dict[Hashable, float] = {}

    def take_sample(self, thread_id: int, now: float) -> list[str]:
        """Sample the run in the thread `thread_id`. Describe the calls that have become overdue.

        A call is described again each time that its duration has doubled.
        """
        backend = self._dispatcher.backend
        calls = self._find_local_call(thread_id)
        has_unread_replies = False
        if isinstance(backend, WorkerBackend):
            tasks, n_replies = list(backend._unfinished.values()), backend._replies.qsize()
            # Tasks start in the order of submission.
            for task in tasks[: self.worker_count]:
                calls[task] = _RunningCall(task.n_points, " on a worker")
            n_busy = min(max(len(tasks) - n_replies, 0), self.worker_count)
            self._busy_fractions.append(n_busy / self.worker_count)
            self.utilization = sum(self._busy_fractions) / len(self._busy_fractions)
            has_unread_replies = n_replies > 0  # so some of `tasks` have finished
        self._start_times = {key: self._start_times.get(key, now) for key in calls}
        self._reported_seconds = {key: self._reported_seconds.get(key, 0.0) for key in calls}
        messages = []
        for key, call in () if has_unread_replies else calls.items():
            elapsed_seconds = now - self._start_times[key]
            if elapsed_seconds >= max(
                self._compute_overdue_seconds(call), 2 * self._reported_seconds[key]
            ):
                self._reported_seconds[key] = elapsed_seconds
                messages.append(self._describe_overdue_call(call, elapsed_seconds))
        return messages

    def _find_local_call(self, thread_id: int) -> dict[Hashable, _RunningCall]:
        """Return the call of the model on the thread's stack, if there is one, by its frame."""
        model = self._dispatcher.model
        innermost = sys._current_frames().get(thread_id)
        frame = _find_frame(innermost, type(model).call.__code__)
        if frame is None or innermost is None:
            return {}
        points = frame.f_locals[frame.f_code.co_varnames[1]]  # the argument after `self`
        point = f" at {model.layout.describe_point(points[0])}" if len(points) == 1 else ""
        line = f"{innermost.f_code.co_filename}, line {innermost.f_lineno}"
        return {frame: _RunningCall(len(points), f"{point}, now in {line}")}

    def _compute_overdue_seconds(self, call: _RunningCall) -> float:
        expected_seconds = self._dispatcher._seconds_per_point * call.n_points
        if not expected_seconds:
            return _FIRST_EVALUATION_SECONDS
        return max(_MIN_OVERDUE_SECONDS, _OVERDUE_FACTOR * expected_seconds)

    def _describe_overdue_call(self, call: _RunningCall, elapsed_seconds: float) -> str:
        subject = "an evaluation" if call.n_points == 1 else f"a batch of {call.n_points} points"
        seconds = self._dispatcher._seconds_per_point
        recent = (
            f"Recent evaluations took up to {seconds:.3g} s" if seconds else "None has finished"
        )
        backend = self._dispatcher.backend
        timeout = backend.timeout if isinstance(backend, WorkerBackend) else None
        advice = "pass timeout= to reject such points"
        if timeout is not None:
            advice = f"the timeout is {format_duration(timeout)}"
        return (
            f"overdue: {subject} has run for {format_duration(elapsed_seconds)}{call.location}. "
            f"{recent}; {advice}."
        )


def is_auditing(thread_id: int) -> bool:
    """Return True if the thread `thread_id` is within an audit of the sample."""
    # A variable that held this function's own frame would form a cycle that keeps the run alive.
    code = StageRunner.audit_sample.__code__
    return _find_frame(sys._current_frames().get(thread_id), code) is not None


def _find_frame(innermost: FrameType | None, code: CodeType) -> FrameType | None:
    """Return the frame that runs `code`, among `innermost` and its callers."""
    frames = () if innermost is None else traceback.walk_stack(innermost)
    return next((frame for frame, _ in frames if frame.f_code is code), None)
