"""The evaluations of the current step, kept so that an interrupted step can be replayed.

A completed request goes to the log, and is replayed from there. The journal holds only what the
log lacks: the chunks of an incomplete request, and derived quantities.
"""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.evaluation.log import JournalEntry
from demetropolis.evaluation.log_store import LogStore
from demetropolis.model import BatchResult


class Journal:
    """Records requests in `log`, each once however often its step is repeated.

    Args:
        log: The records so far, including those of an interrupted step.
        n_records: The number of them that precede that step.
        entries: The journal of that step.

    Attributes:
        n_records: The number of records of the requests that have been answered. It is below
            `log.n_records` while a step is replayed.
        n_requests: The number of requests that the current step has completed.
    """

    def __init__(self, log: LogStore, n_records: int = 0, entries: Iterable[JournalEntry] = ()):
        self.log, self.n_records, self.n_requests = log, n_records, 0
        # Plain tuples of the fields of `JournalEntry`, which are cheaper, until they are read.
        self._entries: list[Any] = []
        self._n_completed_entries = 0
        self._restored: dict[int, list[JournalEntry]] = {}
        for entry in entries:
            self._restored.setdefault(entry.request, []).append(entry)
        self.is_replaying = bool(self._restored) or n_records < log.n_records

    @property
    def entries(self) -> tuple[JournalEntry, ...]:
        """The entries of the current step."""
        entries = self._entries
        for index, entry in enumerate(entries):
            if type(entry) is tuple:
                entries[index] = JournalEntry(*entry)
        return (*(entry for chunks in self._restored.values() for entry in chunks), *entries)

    def add_chunk(
        self, points: Array, outcome: BatchResult, log_prior: Array | None, start: int = 0
    ) -> None:
        """Keep the `outcome` of the current request's `points`, which begin at its row `start`."""
        self._entries.append((points, outcome, self.n_requests, start, log_prior, self.n_records))

    def complete_request(self, x: Array, outcome: BatchResult, log_prior: Array | None) -> None:
        """Log the request for the points `x`, and drop its chunks if the log can replace them."""
        if self.n_records == self.log.n_records:
            self.log.append_batch(x, outcome, log_prior)
        self.n_records += len(x)
        self.n_requests += 1
        if self._entries:
            if not outcome.derived and outcome.n_calls == len(x):
                del self._entries[self._n_completed_entries :]
            elif outcome.outputs is not None:  # they may be large, and the log has them now
                chunks = map(_remove_outputs, self._entries[self._n_completed_entries :])
                self._entries[self._n_completed_entries :] = list(chunks)
            self._n_completed_entries = len(self._entries)
        if self.is_replaying:
            self.is_replaying = (
                self.n_records < self.log.n_records
                or max(self._restored, default=-1) >= self.n_requests
            )

    def replay_request(self, x: Array, needs_derived: bool) -> dict[int, BatchResult] | None:
        """Return the known outcomes of the request for `x`, by their first row.

        Returns:
            None if the earlier attempt at this step requested something else.
        """
        entries = self._restored.get(self.n_requests, [])
        if not all(np.array_equal(e.points, x[e.start :][: len(e.points)]) for e in entries):
            return None
        outcomes, row = {entry.start: entry.outcome for entry in entries}, 0
        if self.n_records == self.log.n_records:
            return outcomes
        if sum(len(entry.points) for entry in entries) < len(x):  # completed by a later attempt
            entries, outcomes = [], {}
        for chunk in self.log.iterate_chunks(self.n_records, self.n_records + len(x), True):
            if not np.array_equal(chunk.points, x[row : row + len(chunk)]):
                return None
            if not entries:
                if needs_derived and chunk.log_likelihood.max() > -np.inf:
                    return None
                outcomes[row] = chunk.build_outcome()
            row += len(chunk)
        return outcomes if row == len(x) else None

    def end_replay(self) -> None:
        """Give up the rest of the interrupted step. Its evaluations stay in the log."""
        entries = [entry for chunks in self._restored.values() for entry in chunks]
        for entry in select_unlogged(entries, self.log.n_records):
            self.log.append_batch(entry.points, entry.outcome, entry.log_prior)
        self._restored = {i: chunks for i, chunks in self._restored.items() if i < self.n_requests}
        self.n_records, self.is_replaying = self.log.n_records, False

    def end_step(self) -> None:
        """Drop the entries of a step that has made requests."""
        self._entries.clear()
        self._restored = {}
        self._n_completed_entries = self.n_requests = 0


def _remove_outputs(fields: Any) -> JournalEntry:
    entry: JournalEntry = JournalEntry(*fields) if type(fields) is tuple else fields
    return attrs.evolve(entry, outcome=entry.outcome._replace(outputs=None))


def select_unlogged(entries: Iterable[JournalEntry], n_records: int) -> list[JournalEntry]:
    """Return the chunks of the incomplete request, by row, if the log has `n_records` records."""
    unlogged = [entry for entry in entries if entry.first_record >= n_records]
    return sorted(unlogged, key=lambda entry: entry.start)
