"""Corrupts checkpoints at random, then loads and resumes each one.

    python -m benchmarks.corruption [--corruptions 1000] [--seed 0]

Each attempt must give the original data or a `CheckpointError`. An error's `result` may hold only
original draws, and a refused file must be left unchanged.
"""

import argparse
import collections
import contextlib
import itertools
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import attrs
import numpy as np

import demetropolis as dm
from demetropolis.checkpoint.codec import encode_value
from demetropolis.evaluation.backend import Dispatcher

HEADER_BYTES = 100  # SQLite's file header; the schema is in the rest of the first page
PAGE_BYTES = 4096  # SQLite's default
PAGE_HEADER_BYTES = 24  # a B-tree page's header, and its first cell pointers
SECTOR_BYTES = 512
MAX_CHECK_CALLS = 100
N_DRAWS, N_EXTRA_DRAWS = 200, 3


def zero_block(data, rng):
    size = rng.choice([SECTOR_BYTES, PAGE_BYTES])
    start = rng.integers(len(data) - size + 1)
    start -= start % size if rng.random() < 0.5 else 0
    data[start : start + size] = bytes(size)


def flip_bits(data, rng):
    for index in rng.integers(len(data), size=rng.choice([1, 2, 8])):
        data[index] ^= 1 << int(rng.integers(8))


def truncate_file(data, rng):
    # Not to 0 bytes: an empty file is, by design, taken for a new run.
    size = rng.integers(PAGE_BYTES, len(data))
    del data[rng.choice([size, size - size % PAGE_BYTES, 1 + size % PAGE_BYTES]) :]


def damage_header(data, rng):
    data[rng.integers(HEADER_BYTES)] = rng.choice([0, 1, 2, 3, 255, rng.integers(256)])


def damage_schema(data, rng):
    start = data.index(b"CREATE TABLE") - 2 * PAGE_HEADER_BYTES
    data[rng.integers(start, PAGE_BYTES)] ^= 1 << int(rng.integers(8))


def damage_page_header(data, rng):
    page = rng.integers(1, len(data) // PAGE_BYTES)
    data[page * PAGE_BYTES + rng.integers(PAGE_HEADER_BYTES)] ^= 1 << int(rng.integers(8))


def misplace_page(data, rng):
    source, target = PAGE_BYTES * rng.choice(len(data) // PAGE_BYTES, 2, replace=False)
    data[target : target + PAGE_BYTES] = data[source : source + PAGE_BYTES]


CORRUPTIONS = (
    zero_block, flip_bits, truncate_file, damage_header, damage_schema, damage_page_header,
    misplace_page,
)  # fmt: skip


def run_sampler(build_sampler, n_draws, path, on_call=lambda: None):
    def log_density(mu, sigma, data):
        on_call()
        return -0.5 * np.mean((data - mu) ** 2) - sigma, {"product": mu * sigma}

    parameters = {"mu": dm.Real(), "sigma": dm.Real(lower=0), "data": np.linspace(0, 1, 700)}
    model = dm.Model(log_density, parameters=parameters)
    options = {"warmup": 40, "rng": 1, "keep_warmup": True, "checkpoint": path}
    return dm.sample(model, build_sampler(), n_draws, **options)


@attrs.frozen
class Original:
    """An intact checkpoint, and its results when loaded and when extended, and its log."""

    build_sampler: object
    data: bytes
    loaded: dm.Result
    extended: dm.Result
    records: tuple


def write_original(build_sampler, path):
    """Writes a file with many commits and chunks, free pages, and a journal."""
    for n_draws in range(25, N_DRAWS + 1, 25):
        run_sampler(build_sampler, n_draws, path)

    def interrupt_run():
        if next(calls) == 0:
            raise KeyboardInterrupt

    # The first calls check the model, so try until the interrupt is within a generation.
    for n_calls in range(1, MAX_CHECK_CALLS):
        calls = itertools.count(-n_calls)
        with (
            contextlib.suppress(KeyboardInterrupt),
            mock.patch.object(Dispatcher, "_target_chunk_seconds", 0),
        ):
            run_sampler(build_sampler, N_DRAWS + N_EXTRA_DRAWS, path, interrupt_run)
        if (loaded := dm.load(path)).state.journal:
            break
    assert loaded.state.journal
    data, records = path.read_bytes(), encode_records(loaded)
    extended = run_sampler(build_sampler, N_DRAWS + N_EXTRA_DRAWS, path)
    return Original(build_sampler, data, loaded, extended, records)


def encode_result(result):
    arrays = [result.draws, result.log_density, result["product"], result.warmup.draws]
    arrays.append(result.layout.fixed["data"])
    values = [array.tolist() for array in arrays], result.n_evaluations, result.converged
    return values, repr(result.moves), encode_value((result.state, result.reports), "result", True)


def encode_records(result):
    log = result.evaluations
    return log.points.tobytes(), log.log_density.tobytes(), log.seconds.tobytes(), list(log.cause)


def get_rows(result):
    arrays = result.draws, result.log_density, result["product"]
    n_draws = result.draws.shape[1]
    return {b"".join(array[:, row].tobytes() for array in arrays) for row in range(n_draws)}


def attempt_load(path, original):
    try:
        result = dm.load(path)
    except dm.CheckpointError as error:
        if error.result is None:
            return "refused"
        recovered = error.result
    else:
        assert encode_result(result) == encode_result(original.loaded), "altered data"
        try:  # the log is read on demand
            assert encode_records(result) == original.records, "altered evaluations"
        except dm.CheckpointError:
            return "unaltered, but its log is refused"
        return "unaltered"
    assert get_rows(recovered) <= get_rows(original.loaded), "altered draws in the error"
    return "refused, with intact draws"


def attempt_resume(path, original):
    before = path.read_bytes()
    try:
        result = run_sampler(original.build_sampler, N_DRAWS + N_EXTRA_DRAWS, path)
    except dm.CheckpointError:
        assert path.read_bytes() == before, "a refused file was changed"
        return "refused"
    expected = encode_result(original.extended)[:2]
    assert encode_result(result)[:2] == expected, "altered data"
    assert encode_result(dm.load(path))[:2] == expected, "altered data in the extended file"
    return "unaltered"


def run_corruptions(n_corruptions, directory, seed=0):
    """Returns the count of each outcome."""
    rng, counts = np.random.default_rng(seed), collections.Counter({"failures": 0})
    samplers = (dm.auto, dm.dream_zs)
    originals = [write_original(s, Path(directory, f"{s.__name__}.db")) for s in samplers]
    path = Path(directory, "corrupted.db")
    for index, corrupt in zip(range(n_corruptions), itertools.cycle(CORRUPTIONS), strict=False):
        original = originals[index % len(originals)]
        data = bytearray(original.data)
        while data == original.data:
            corrupt(data, rng)
        for attempt in (attempt_load, attempt_resume):
            path.write_bytes(data)
            try:
                counts[f"{attempt.__name__}: {attempt(path, original)}"] += 1
            except Exception:
                print(f"corruption {index} ({corrupt.__name__}):", file=sys.stderr)
                traceback.print_exc()
                counts["failures"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corruptions", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", dm.ConvergenceWarning)
    with tempfile.TemporaryDirectory() as directory:
        counts = run_corruptions(options.corruptions, directory, options.seed)
    for name, count in sorted(counts.items()):
        print(f"{name}: {count}")
    return counts["failures"] > 0


if __name__ == "__main__":
    sys.exit(main())
