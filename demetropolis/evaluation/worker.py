"""The code that runs in a worker, and the replies that it sends."""

import contextlib
import enum
import faulthandler
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from time import monotonic, perf_counter
from typing import Any, NamedTuple, TypeVar

from demetropolis.core.arrays import Array
from demetropolis.core.deadline import evaluation_deadline
from demetropolis.core.errors import ModelError
from demetropolis.evaluation.payload import ModelCopy
from demetropolis.model import Model

T = TypeVar("T")

_MAX_CACHED_MODELS = 8  # a cluster's workers outlive a run, and may serve several at once

# By process id and run key. The driver's own threads find the model here, without pickling.
LOCAL_MODELS: dict[tuple[int, str], Model] = {}
# By run key, least recently used first: the payload, and its copies by thread id.
_received_models: dict[str, tuple[bytes, dict[int, ModelCopy]]] = {}
_received_models_lock = threading.Lock()


class Status(enum.Enum):
    """How an attempt to evaluate points ended, and so what `Reply.value` holds."""

    OK = enum.auto()  # the outcome
    ERROR = enum.auto()  # the exception to raise, pickled if it comes from another process
    MODEL_MISSING = enum.auto()  # nothing
    TIMEOUT = enum.auto()  # nothing
    CRASHED = enum.auto()  # a description of the worker's exit


class Reply(NamedTuple):
    """The end of one attempt to evaluate points."""

    status: Status
    value: Any = None
    seconds: float = 0.0


def run_executor_task(
    run_key: str, points: Array, payload: bytes | None, timeout: float | None
) -> Reply:
    """Evaluate `points` in a worker of the user's executor.

    Args:
        run_key: Identifies the model.
        points: Constrained points, shape `(n, d)`.
        payload: The serialized model, if the driver expects that this worker lacks it.
        timeout: Seconds after which the evaluation is abandoned.
    """
    local_model = LOCAL_MODELS.get((os.getpid(), run_key))
    model = local_model or _get_thread_copy(run_key, payload)
    if model is None:
        return Reply(Status.MODEL_MISSING)
    reply = call_with_timeout(lambda: _evaluate_points(model, points), timeout)
    if reply is None:
        # The abandoned evaluation still uses this thread's copy.
        _received_models.get(run_key, (b"", {}))[1].pop(threading.get_ident(), None)
        return Reply(Status.TIMEOUT, None, timeout or 0.0)
    return reply if local_model else _make_picklable(reply)


def serve_requests(connection: Any, inherited_model: Model | None = None) -> None:
    """Run a worker of `ProcessBackend`.

    It receives the payload and acknowledges it. Then it answers each array of points with a
    `Reply`, until it receives None. A forked worker uses `inherited_model` instead of the payload.
    """
    _isolate_process()
    faulthandler.enable(2)  # a crash prints its traceback to stderr
    with contextlib.suppress(EOFError, ConnectionError):  # the driver has ended
        payload = connection.recv_bytes()
        try:
            model = inherited_model or ModelCopy(payload)
        except Exception as error:
            connection.send(Reply(Status.ERROR, f"{type(error).__name__}: {error}"))
            return
        del payload
        connection.send(Reply(Status.OK))
        while (points := connection.recv()) is not None:
            connection.send(_make_picklable(_evaluate_points(model, points)))


def call_with_timeout(function: Callable[[], T], timeout: float | None) -> T | None:
    """Return `function()`, or None after `timeout` seconds, leaving it in a daemon thread."""
    if timeout is None:
        return function()
    future: Future[T] = Future()

    def run_function() -> None:
        evaluation_deadline.set(monotonic() + timeout)
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future.result() if wait([future], timeout).done else None


def _isolate_process() -> None:
    """Start a process group, which Ctrl-C does not reach and which can be killed as a whole."""
    if sys.platform != "win32":
        os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # child programs would inherit SIG_IGN
    # A background process group is suspended if it reads from the terminal.
    with open(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)


def _evaluate_points(model: Model | ModelCopy, points: Array) -> Reply:
    start_time = perf_counter()
    try:
        outcome = model.call(points)
    except ModelError as error:
        return Reply(Status.ERROR, error, perf_counter() - start_time)
    return Reply(Status.OK, outcome, perf_counter() - start_time)


def _get_thread_copy(run_key: str, payload: bytes | None) -> ModelCopy | None:
    with _received_models_lock:
        entry = _received_models.pop(run_key, None if payload is None else (payload, {}))
        if entry is None:
            return None
        payload, copies = _received_models[run_key] = entry
        if len(_received_models) > _MAX_CACHED_MODELS:
            del _received_models[next(iter(_received_models))]
        if (thread_id := threading.get_ident()) not in copies:
            copies[thread_id] = ModelCopy(payload)
        return copies[thread_id]


def _make_picklable(reply: Reply) -> Reply:
    """Pickle a reply's error with its traceback as text, or else a substitute for it."""
    if reply.status is not Status.ERROR:
        return reply
    import cloudpickle

    error: ModelError = reply.value
    note = "In the worker:\n" + "".join(traceback.format_exception(error.original))
    error.original.add_note(note)
    try:
        pickled = cloudpickle.dumps(error)
        pickle.loads(pickled)
    except Exception:
        substitute = ModelError(str(error), error.point, RuntimeError(note), error.bad_output)
        pickled = pickle.dumps(substitute)
    return reply._replace(value=pickled)
