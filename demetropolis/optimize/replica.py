"""Runs a copy of a local optimization ahead, so that it need not wait for the others."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.prefetch import Prediction, PrefetchQueue
from demetropolis.core.state import State
from demetropolis.optimize.local_search import SearchCoroutine


class Replica:
    """Advances a coroutine whenever its own points have values, and predicts its next ones.

    The original makes the same requests later, in step with all other optimizations. The replica
    ends if it was sent another reply than the original.

    Args:
        search: The copy, which must have no side effects.
        queue: Receives its points.
        read_reply: Returns the log densities to send for a state, or None if those are unknown
            until the original has its reply.
    """

    def __init__(
        self,
        search: SearchCoroutine[Any],
        queue: PrefetchQueue,
        read_reply: Callable[[State], Array | None],
    ):
        self._search, self._queue, self._read_reply = search, queue, read_reply
        # Exactly one of these is ahead: the replies that only the original or the replica has had.
        self._original_replies: collections.deque[Array | None] = collections.deque([None])
        self._own_steps: collections.deque[tuple[list[Prediction], Array]] = collections.deque()
        self._points: Array | None = None
        self._predictions: list[Prediction] | None = None
        self._is_blocked = self._has_ended = False

    def predict_points(self) -> None:
        """Advance as far as the known values and the limits of the queue allow."""
        queue = self._queue
        while self._original_replies and not self._has_ended:
            self._send_reply(self._original_replies.popleft())
        while not (self._has_ended or self._is_blocked):
            assert self._points is not None
            if self._predictions is None:
                lead, n_points = len(self._own_steps), len(self._points)
                is_risky = lead and queue.n_pending + n_points > queue.allowance
                if is_risky or not queue.can_afford(n_points):
                    return
                self._predictions = queue.predict_points(self._points, lead)
            if any(prediction.value is None for prediction in self._predictions):
                return
            reply = self._read_reply(queue.build_state(self._points, self._predictions))
            if reply is None:
                self._is_blocked = True
            else:
                self._own_steps.append((self._predictions, reply))
                self._send_reply(reply)

    def record_reply(self, reply: Array) -> None:
        """Take note of the log densities that the original has been sent."""
        if self._own_steps:
            predictions, own_reply = self._own_steps.popleft()
            self._queue.discard_predictions(predictions)
            if not np.array_equal(reply, own_reply):
                self.close()
        elif not self._has_ended:
            self._queue.discard_predictions(self._predictions or ())
            self._original_replies.append(reply)

    def close(self) -> None:
        """End the replica, and discard the points that the original has not requested."""
        self._has_ended = True
        for predictions, _ in self._own_steps:
            self._queue.discard_predictions(predictions)
        self._queue.discard_predictions(self._predictions or ())
        self._own_steps.clear()

    def _send_reply(self, reply: Any) -> None:
        self._predictions, self._is_blocked = None, False
        try:
            with np.errstate(all="ignore"):
                self._points = self._search.send(reply)
        except Exception:  # its end; or an error, which the original raises if it gets that far
            self._has_ended = True
