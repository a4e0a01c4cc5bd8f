"""Reads a checkpoint without its model."""

import errno
import os

from demetropolis.checkpoint.reader import DamagedCheckpointError, IntactDraws, read_checkpoint
from demetropolis.checkpoint.writer import resolve_path
from demetropolis.output.build import build_result
from demetropolis.output.result import Result
from demetropolis.runtime.state import Snapshot


def load(path: str | os.PathLike[str]) -> Result:
    """The run in a checkpoint, as of its last commit. The run may still be writing.

    It needs neither the model nor the classes of a custom sampler, and runs no code from the file.
    So `result.sampler` is None. To resume with `initial=result`, pass the sampler again only if it
    holds your own classes or arrays. `result.evaluations` is read from the file when it is used.

    Args:
        path: The path that `sample` was given as `checkpoint`.

    Raises:
        FileNotFoundError: There is no such file.
        CheckpointError: The file is not a checkpoint, is damaged, or has a newer format. If part
            of a damaged file is intact, the error's `result` holds that part.
    """
    absolute_path = resolve_path("path", path)
    if not absolute_path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    try:
        snapshot, _ = read_checkpoint(absolute_path, for_writing=False)
    except DamagedCheckpointError as error:
        if isinstance(error.intact, Snapshot):
            error.result = build_result(error.intact)
        elif error.intact is not None:
            error.result = _build_partial_result(error.intact)
        raise
    return build_result(snapshot)


def _build_partial_result(intact: IntactDraws) -> Result:
    rows = intact.rows
    return Result(
        draws=rows.x.swapaxes(0, 1),
        log_density=rows.log_density.T,
        derived={name: values.swapaxes(0, 1) for name, values in rows.derived.items()},
        layout=intact.layout,
        n_evaluations=intact.n_evaluations,
        failures=intact.failures,
        converged=False,
        diagnosis="these are only the intact draws of a damaged checkpoint",
        stop_reason="the checkpoint is damaged",
    )
