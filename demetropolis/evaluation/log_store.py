"""The append-only storage of the evaluation log: in memory at first, then in a temporary file."""

import bisect
import functools
import itertools
import mmap
import pickle
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.core.errors import CheckpointError
from demetropolis.model.batch_result import BatchResult, join_outputs

# All empirical.
CHUNK_BYTES = 2**20
MAX_MEMORY_BYTES = 2**23  # chunks beyond this go to the temporary file
_BYTES_PER_BATCH, _BYTES_PER_RECORD = 500, 48  # of the Python objects in a pending batch

# Natural points `(n, d)`, their outcome, and their log priors `(n,)` or None for zeros.
Batch = tuple[Array, BatchResult, Array | None]


@attrs.frozen(eq=False)
class LogChunk:
    """Consecutive records of the log.

    Attributes:
        points: In the user's units, shape `(n, d)`.
        log_likelihood: The model's own values, shape `(n,)`.
        log_density: Those plus the declared priors, shape `(n,)`.
        seconds: The durations, shape `(n,)`; NaN where unknown.
        cause_indices: Indices into `causes`, shape `(n,)`.
        causes: An empty string, for no failure, and then the distinct causes of failures.
        outputs: `BatchResult.outputs`, shape `(n, ...)`; None if there are none, or not read.
    """

    points: Array
    log_likelihood: Array
    log_density: Array
    seconds: Array
    cause_indices: Array
    causes: tuple[str, ...]
    outputs: Array | None = None

    def __len__(self) -> int:
        return len(self.points)

    @classmethod
    def from_batches(cls, batches: Sequence[Batch]) -> "LogChunk":
        """Copy the rows of `batches`, of which there is at least one, into a chunk."""
        points, outcomes, priors = zip(*batches, strict=True)
        values = log_density = np.concatenate([outcome.values for outcome in outcomes])
        sizes = list(map(len, points))
        if any(prior is not None for prior in priors):
            pairs = zip(sizes, priors, strict=True)
            log_density = values + np.concatenate(
                [np.zeros(n) if p is None else p for n, p in pairs]
            )
        seconds: list[float] = []
        causes, cause_indices = {"": 0}, np.zeros(len(values), np.int32)
        for size, outcome in zip(sizes, outcomes, strict=True):
            for row, cause in outcome.failures:
                cause_indices[len(seconds) + row] = causes.setdefault(cause, len(causes))
            seconds += outcome.seconds or [np.nan] * size
        outputs = join_outputs([(n, o.outputs) for n, o in zip(sizes, outcomes, strict=True)])
        return cls(
            np.concatenate(points), values, log_density, np.array(seconds, np.float32),
            cause_indices, tuple(causes), outputs,
        )  # fmt: skip

    def slice_rows(self, start: int, stop: int) -> "LogChunk":
        """Return a view of the records from `start` up to `stop`."""
        fields = attrs.astuple(self, recurse=False)
        return LogChunk(*(f[start:stop] if isinstance(f, np.ndarray) else f for f in fields))  # type: ignore[arg-type]

    def build_outcome(self) -> BatchResult:
        """Return the records as the model returned them, but without derived quantities."""
        rows = np.flatnonzero(self.cause_indices).tolist()
        failures = tuple((row, self.causes[self.cause_indices[row]]) for row in rows)
        seconds = tuple(self.seconds.tolist())
        outputs = None if self.outputs is None else self.outputs.copy()
        return BatchResult(self.log_likelihood.copy(), {}, failures, len(self), seconds, outputs)


class Segment(NamedTuple):
    """The location of one chunk.

    Attributes:
        n_records: The length of the chunk.
        read_chunk: Returns the chunk. Its argument is whether the outputs are required.
        is_external: Whether it is in a file that others may change or delete.
    """

    n_records: int
    read_chunk: Callable[[bool], LogChunk]
    is_external: bool = False


class _SpillFile:
    """An anonymous temporary file, which the system deletes even after a kill."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write_chunk(self, chunk: LogChunk) -> Segment:
        records, outputs = map(
            self._write_value, (attrs.evolve(chunk, outputs=None), chunk.outputs)
        )
        return Segment(len(chunk), functools.partial(self._read_chunk, records, outputs))

    def _write_value(self, value: Any) -> tuple[int, int]:
        start, data = self._file.tell(), memoryview(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        while data:
            data = data[self._file.write(data) :]
        return start, self._file.tell()

    def _read_chunk(
        self, records: tuple[int, int], outputs: tuple[int, int], with_outputs: bool
    ) -> LogChunk:
        chunk: LogChunk = self._read_value(*records)
        return attrs.evolve(chunk, outputs=self._read_value(*outputs)) if with_outputs else chunk

    def _read_value(self, start: int, stop: int) -> Any:
        # A map leaves the file position alone, so a signal handler may read during a write.
        offset = start - start % mmap.ALLOCATIONGRANULARITY
        descriptor = self._file.fileno()
        with mmap.mmap(descriptor, stop - offset, access=mmap.ACCESS_READ, offset=offset) as view:
            return pickle.loads(view[start - offset :])


class LogStore:
    """Records in the order of their requests. It can be read between any two of its statements.

    Args:
        segments: The records so far.

    Attributes:
        n_records: The number of records.
    """

    def __init__(self, segments: Iterable[Segment] = ()):
        self._segments = list(segments)
        self._starts = [0, *itertools.accumulate(s.n_records for s in self._segments)]
        self.n_records = self._starts[-1]
        # The number of segments, and the batches after them. It is replaced in one assignment.
        self._pending: tuple[int, list[Batch]] = len(self._segments), []
        self._n_pending_bytes = self._n_memory_bytes = 0
        self._spill_file: _SpillFile | None = None
        self._can_spill = True
        self._last_read: tuple[tuple[int, bool], LogChunk] | None = None

    def append_batch(self, x: Array, outcome: BatchResult, log_prior: Array | None) -> None:
        """Add one record per row of `x`. The arrays must not change afterwards."""
        n_rows = len(x)
        n_bytes = x.nbytes + _BYTES_PER_RECORD * n_rows
        if outcome.derived:
            outcome = outcome._replace(derived={})
        if outcome.outputs is not None:
            n_bytes += outcome.outputs.nbytes
        self._pending[1].append((x, outcome, log_prior))
        self.n_records += n_rows
        self._n_pending_bytes += n_bytes + _BYTES_PER_BATCH
        if self._n_pending_bytes >= CHUNK_BYTES:
            self._add_chunk(LogChunk.from_batches(self._pending[1]))

    def iterate_chunks(self, start: int, stop: int, with_outputs: bool) -> Iterator[LogChunk]:
        """Yield the records from `start` up to `stop`, with outputs at least if `with_outputs`."""
        (n_segments, pending), starts = self._pending, self._starts
        index = bisect.bisect_right(starts, start) - 1
        while start < stop and index < n_segments:
            chunk, offset = self._read_segment(index, with_outputs), starts[index]
            yield chunk.slice_rows(start - offset, stop - offset)
            index += 1
            start = starts[index]
        # Only the requested batches are joined, so that reading the latest records is cheap.
        offset = starts[n_segments]
        batches: list[Batch] = []
        for batch in pending[:]:
            if offset + len(batch[0]) <= start and not batches:
                offset += len(batch[0])
            else:
                batches.append(batch)
        if batches and start < stop:
            yield LogChunk.from_batches(batches).slice_rows(start - offset, stop - offset)

    def copy_records(self, stop: int) -> "LogStore":
        """Return a store of the first `stop` records, which depends on no external file.

        Records that can no longer be read are left out, with a warning.
        """
        n_shared = min(bisect.bisect_right(self._starts, stop) - 1, self._pending[0])
        if any(segment.is_external for segment in self._segments):
            n_shared = 0
        copy = LogStore(self._segments[:n_shared])
        copy._n_memory_bytes = self._n_memory_bytes
        copy._add_chunks(self._iterate_readable_chunks(copy.n_records, stop))
        return copy

    def __repr__(self) -> str:
        return f"<LogStore: {self.n_records:,} records>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _build_store, (list(self._iterate_readable_chunks(0, self.n_records)),)

    def _iterate_readable_chunks(self, start: int, stop: int) -> Iterator[LogChunk]:
        boundaries = [start, *(index for index in self._starts if start < index < stop), stop]
        n_lost, last_error = 0, None
        for first, end in itertools.pairwise(boundaries):
            try:
                yield from self.iterate_chunks(first, end, with_outputs=True)
            except CheckpointError as error:
                n_lost, last_error = n_lost + end - first, str(error)
        if n_lost:
            message = f"{n_lost:,} records are left out of result.evaluations: {last_error}"
            warnings.warn(message, stacklevel=2)

    def _read_segment(self, index: int, with_outputs: bool) -> LogChunk:
        last_read, key = self._last_read, (index, with_outputs)
        if last_read is None or last_read[0] != key:
            last_read = self._last_read = key, self._segments[index].read_chunk(with_outputs)
        return last_read[1]

    def _add_chunks(self, chunks: Iterable[LogChunk]) -> None:
        for chunk in chunks:
            self._add_chunk(chunk)
            self.n_records += len(chunk)

    def _add_chunk(self, chunk: LogChunk) -> None:
        """Add `chunk` as segments of about `CHUNK_BYTES`, in place of the pending batches."""
        fields = attrs.astuple(chunk, recurse=False)
        n_bytes = sum(field.nbytes for field in fields if isinstance(field, np.ndarray))
        n_bytes += sum(map(len, chunk.causes))
        is_in_memory = self._n_memory_bytes + n_bytes <= MAX_MEMORY_BYTES
        self._n_memory_bytes += n_bytes
        size = CHUNK_BYTES * len(chunk) // n_bytes + 1
        for start in range(0, len(chunk), size):
            part = chunk.slice_rows(start, start + size)
            self._segments.append(_keep_chunk(part) if is_in_memory else self._spill_chunk(part))
            self._starts.append(self._starts[-1] + len(part))
        self._pending, self._n_pending_bytes = (len(self._segments), []), 0

    def _spill_chunk(self, chunk: LogChunk) -> Segment:
        if self._can_spill:
            try:
                self._spill_file = self._spill_file or _SpillFile()
                return self._spill_file.write_chunk(chunk)
            except OSError as error:
                self._can_spill = False
                warnings.warn(
                    f"The evaluation log could not be written to a temporary file ({error}), so "
                    "it stays in memory. Set TMPDIR to a directory with free space.",
                    stacklevel=2,
                )
        return _keep_chunk(chunk)


def _keep_chunk(chunk: LogChunk) -> Segment:
    return Segment(len(chunk), lambda with_outputs: chunk)


def _build_store(chunks: Iterable[LogChunk]) -> LogStore:
    store = LogStore()
    store._add_chunks(chunks)
    return store
