"""Any number of workers on a simulated clock, for benchmarks and tests of prefetching."""

import contextlib
import heapq
import itertools
import math
import time
from unittest.mock import patch

import numpy as np

from demetropolis import session
from demetropolis.core.errors import ModelError
from demetropolis.evaluation.backend import TaskResult
from demetropolis.evaluation.worker_dispatcher import WorkerDispatcher

MEAN_SECONDS, SIGMA = 0.2, 0.5
N_CHECKED_POINTS = 4  # as for a pool of processes


def draw_duration(point):
    """Return a log-normal duration in seconds, seeded by `point`."""
    rng = np.random.default_rng(np.asarray(point, float).view(np.uint64))
    return MEAN_SECONDS * rng.lognormal(-(SIGMA**2) / 2, SIGMA)


class SimulatedBackend:
    """Workers that take tasks in order of submission. As on threads, none can be stopped.

    Args:
        model: Evaluated in this process, when a task is submitted.
        worker_count: The number of workers.
        get_duration: Maps a point to its simulated seconds.
        charges_driver: Whether the CPU time outside the model advances the clock.

    Attributes:
        now: The simulated time.
        n_submitted: The number of points submitted so far.
    """

    timeout, has_lost_attempts = None, False

    def __init__(self, model, worker_count, get_duration=draw_duration, charges_driver=False):
        self.model, self.worker_count = model, worker_count
        self.now, self.n_submitted = 0.0, 0
        self._get_duration, self._charges_driver = get_duration, charges_driver
        self._task_ids, self._free_times = itertools.count(), [0.0] * worker_count
        self._tasks, self._cpu_time = {}, time.process_time()

    def submit(self, points):
        self._charge_driver()
        task_id, seconds = next(self._task_ids), sum(map(self._get_duration, points))
        try:
            value = self.model.call(points)
        except ModelError as error:
            value = error
        end_time = max(self._free_times[0], self.now) + seconds
        heapq.heapreplace(self._free_times, end_time)
        self._tasks[task_id] = end_time, TaskResult(task_id, value, seconds)
        self.n_submitted += len(points)
        self._cpu_time = time.process_time()
        return task_id

    def wait_for_results(self, task_ids, max_wait_seconds=math.inf):
        self._charge_driver()
        first_end = min(self._tasks[task_id][0] for task_id in task_ids)
        assert first_end < math.inf or not max_wait_seconds, "the run waits for a task that hangs"
        self.now = max(self.now, min(first_end, self.now + max_wait_seconds))
        finished = [task_id for task_id in task_ids if self._tasks[task_id][0] <= self.now]
        return [self._tasks.pop(task_id)[1] for task_id in finished]

    def cancel_tasks(self, task_ids):
        for task_id in task_ids:
            del self._tasks[task_id]

    def close(self):
        self._tasks.clear()

    def _charge_driver(self):
        previous, self._cpu_time = self._cpu_time, time.process_time()
        self.now += (self._cpu_time - previous) * self._charges_driver


@contextlib.contextmanager
def simulate_workers(model, worker_count, **options):
    """Make `sample` use a `SimulatedBackend` with these arguments, and yield its dispatcher."""
    backend = SimulatedBackend(model, worker_count, **options)
    dispatcher = WorkerDispatcher(backend, N_CHECKED_POINTS)
    with patch.object(session, "create_dispatcher", lambda *_: dispatcher):
        yield dispatcher
