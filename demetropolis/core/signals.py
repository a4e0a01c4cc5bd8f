"""Signal handlers: deferral during critical sections, and a commit before termination.

A forked child gets back the handlers that were installed before ours.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs

# A scheduler's notice and, except on Windows, a closed terminal.
TERMINATION_SIGNALS = tuple(s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP"))
_RELEASE_TIMEOUT_SECONDS = 5.0  # for workers to exit; well within SLURM's default 30 s notice
_MAIN_THREAD_TIMEOUT_SECONDS = 1.0  # empirical: a main thread that is slower is in compiled code
_SIGNAL_EXIT_STATUS = 128  # plus the signal number, by the shell's convention
_PIPE_READ_BYTES = 4096  # one byte per signal


@attrs.define(eq=False)
class _Handler:
    """A signal handler of ours, which temporarily replaces `previous`."""

    previous: Any


@attrs.define(eq=False)
class _DeferringHandler(_Handler):
    received: list[int]

    def __call__(self, number: int, frame: Any) -> None:
        self.received.append(number)


@attrs.define(eq=False)
class _TerminationHandler(_Handler):
    """Commits, then calls the previous handler or terminates the process.

    It acts within the handler, since the model could swallow an exception.
    """

    commit: Callable[[], None]
    release: Callable[[], None]
    owner_pid: int | None = attrs.field(factory=os.getpid)  # None once the run has ended

    @property
    def is_active(self) -> bool:
        # Another handler may have chained to this one, which then outlives its run or process.
        return self.owner_pid == os.getpid()

    def __call__(self, number: int, frame: Any) -> None:
        with _watcher.lock:
            _watcher.drain_pipe()
            handlers, original = _get_handler_chain(self)
            try:
                _commit_runs(handlers)
            finally:
                if callable(original):
                    original(number, frame)
                else:
                    signal.signal(number, signal.SIG_DFL)
                    _release_runs(handlers)
                    signal.raise_signal(number)
                    # A container's first process is immune to a signal's default action.
                    raise SystemExit(_SIGNAL_EXIT_STATUS + number)


def _get_handler_chain(handler: Any) -> tuple[list[_TerminationHandler], Any]:
    """Return the active termination handlers from `handler` down, and the handler below them."""
    handlers = []
    while isinstance(handler, _TerminationHandler):
        if handler.is_active:
            handlers.append(handler)
        handler = handler.previous
    return handlers, handler


def _commit_runs(handlers: list[_TerminationHandler]) -> None:
    with contextlib.ExitStack() as stack:  # a commit that raises must not cancel the others
        for handler in handlers:
            stack.callback(handler.commit)


def _release_runs(handlers: list[_TerminationHandler]) -> None:
    for handler in handlers:
        # In a thread, so that a worker that does not exit cannot keep the process alive.
        thread = threading.Thread(target=handler.release, daemon=True)
        thread.start()
        thread.join(_RELEASE_TIMEOUT_SECONDS)


class _SignalWatcher:
    """A thread that handles termination while the main thread is in compiled code.

    Python runs handlers in the main thread, between bytecodes, but writes the signal number to the
    wakeup pipe at once. Both threads drain the pipe under `lock`. So if this thread reads a number,
    the main thread has yet to run the handler, and cannot change the run during the commit.
    Compiled code that holds the GIL blocks this thread too.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._n_runs = 0
        self._pipe: tuple[int, int] | None = None
        self._previous_fd = -1

    @contextlib.contextmanager
    def watch_signals(self) -> Iterator[None]:
        """Keep the thread running for the block. Runs may overlap in any order."""
        if self._pipe is None and sys.platform != "win32":
            self._pipe = os.pipe()
            for fd in self._pipe:
                os.set_blocking(fd, False)
            self._previous_fd = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
            threading.Thread(target=self._watch_pipe, args=(self._pipe,), daemon=True).start()
        self._n_runs += 1
        try:
            yield
        finally:
            self._n_runs -= 1
            if not self._n_runs and _is_main_thread():
                self._close_pipe()

    def drain_pipe(self) -> bytes:
        """Return the pending signal numbers, and forward them to an event loop's wakeup fd."""
        numbers = b""
        with contextlib.suppress(OSError):
            if self._pipe is not None:
                numbers = os.read(self._pipe[0], _PIPE_READ_BYTES)
            if numbers and self._previous_fd >= 0:
                os.write(self._previous_fd, numbers)
        return numbers

    def reset_after_fork(self) -> None:
        """Detach a forked child, whose signals would otherwise reach the parent's thread."""
        self.lock = threading.RLock()
        if self._pipe is not None:
            self._restore_wakeup_fd(self._pipe[1])
            for fd in self._pipe:
                os.close(fd)
            self._pipe = None

    def _restore_wakeup_fd(self, own_fd: int) -> None:
        try:
            current_fd = signal.set_wakeup_fd(self._previous_fd)
        except (OSError, ValueError):  # its owner has closed the previous one
            current_fd = signal.set_wakeup_fd(-1)
        if current_fd != own_fd:
            signal.set_wakeup_fd(current_fd)

    def _close_pipe(self) -> None:
        with self.lock:
            if (pipe := self._pipe) is not None:
                self._restore_wakeup_fd(pipe[1])
                self.drain_pipe()
                self._pipe = None
                os.close(pipe[1])  # wakes the thread, which closes the other end

    def _watch_pipe(self, pipe: tuple[int, int]) -> None:
        poller = select.poll()
        poller.register(pipe[0], select.POLLIN)
        while poller.poll():
            with self.lock:
                if self._pipe is not pipe:
                    os.close(pipe[0])
                    return
                chains = {n: _get_handler_chain(signal.getsignal(n)) for n in self.drain_pipe()}
                for handlers, _ in chains.values():
                    _commit_runs(handlers)
            for number, (handlers, original) in chains.items():
                if handlers and not callable(original):
                    self._terminate_process(number, handlers)

    def _terminate_process(self, number: int, handlers: list[_TerminationHandler]) -> None:
        # Only the main thread can restore the default action, and so exit by the signal itself.
        time.sleep(_MAIN_THREAD_TIMEOUT_SECONDS)
        with self.lock:
            _release_runs(handlers)
            os._exit(_SIGNAL_EXIT_STATUS + number)


_watcher = _SignalWatcher()


def get_handled_signals() -> set[int]:
    """Return the signals whose Python handlers can run, and raise, between any two bytecodes."""
    handled = (number for number in signal.valid_signals() if callable(signal.getsignal(number)))
    return {signal.SIGINT, *TERMINATION_SIGNALS, *handled}


@contextlib.contextmanager
def defer_signals(*numbers: int) -> Iterator[list[int]]:
    """Defer the Python handlers of the signals `numbers` to the end of the block.

    Yields the list of the signals received so far.
    """
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(_raise_signals, received)
        for number in numbers:
            if _is_main_thread() and callable(previous := signal.getsignal(number)):
                stack.callback(signal.signal, number, previous)
                signal.signal(number, _DeferringHandler(previous, received))
        yield received


def _raise_signals(numbers: list[int]) -> None:
    with contextlib.ExitStack() as stack:  # a handler that raises must not cancel the others
        for number in numbers:
            stack.callback(signal.raise_signal, number)


@contextlib.contextmanager
def handle_termination(commit: Callable[[], None], release: Callable[[], None]) -> Iterator[None]:
    """Handle `TERMINATION_SIGNALS` during the block, if it runs in the main thread.

    Args:
        commit: Called first, from another thread if the main thread is in compiled code.
        release: Called before the process exits. A handler that the user had installed is called
            in place of both `release` and the exit.
    """
    with contextlib.ExitStack() as stack:
        if _is_main_thread():
            stack.enter_context(_watcher.watch_signals())
            for number in TERMINATION_SIGNALS:
                # None is a handler installed from C, which could not be restored.
                if (previous := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    handler = _TerminationHandler(previous, commit, release)
                    stack.callback(_remove_handler, number, handler)
                    signal.signal(number, handler)
        yield


def _remove_handler(number: int, handler: _TerminationHandler) -> None:
    handler.owner_pid = None
    if _is_main_thread():
        current = signal.getsignal(number)
        while isinstance(current, _TerminationHandler) and not current.is_active:
            signal.signal(number, current := current.previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


_forking_thread = threading.local()


def _block_signals() -> None:
    """Python discards a signal that reaches a new child before its handlers are restored."""
    numbers = [n for n in signal.valid_signals() if isinstance(signal.getsignal(n), _Handler)]
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


def _restore_handlers_in_child() -> None:
    _watcher.reset_after_fork()
    for number in signal.valid_signals():
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.previous)
    _unblock_signals()


if sys.platform != "win32":
    os.register_at_fork(
        before=_block_signals,
        after_in_parent=_unblock_signals,
        after_in_child=_restore_handlers_in_child,
    )
