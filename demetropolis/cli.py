"""The `demetropolis` command, which summarizes and exports checkpoints."""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import attrs

from demetropolis.core.errors import CheckpointError
from demetropolis.output.load import load
from demetropolis.output.optional import import_optional
from demetropolis.runtime.status import STATUS_REPORT, build_status, estimate_ess, format_duration

_HDF5_MAGIC = b"\x89HDF"  # the first bytes of a netCDF-4 file


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default `sys.argv`, and return its exit status."""
    options = _build_parser().parse_args(arguments)
    try:
        if options.command == "summary":
            print(_summarize_checkpoint(options.checkpoint, options.names))
        else:
            _export_checkpoint(options.checkpoint, options.output, options.force)
    except (CheckpointError, OSError, ImportError, ValueError, KeyError) as error:
        print(f"demetropolis: {error}", file=sys.stderr)
        return 1
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="demetropolis", description="Inspect a checkpoint, even while its run is writing."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = commands.add_parser("summary", help="print the estimates and the diagnostics")
    export = commands.add_parser("export", help="write the draws as netCDF, for ArviZ")
    for command in (summary, export):
        command.add_argument("checkpoint", type=Path, help="the run's file, such as run.db")
    summary.add_argument("names", nargs="*", help="the quantities to show")
    export.add_argument("output", type=Path, help="the file to write, such as out.nc")
    export.add_argument("-f", "--force", action="store_true", help="replace a file of any kind")
    return parser


def _summarize_checkpoint(checkpoint: Path, names: list[str]) -> str:
    """Return the summary of a run. One that has not ended gets its status first."""
    result = load(checkpoint)
    summary, snapshot = result.summary(names or None), result.continuation
    assert snapshot is not None
    if snapshot.state.phase.verdict is not None:
        return str(summary)
    status = build_status(snapshot, estimate_ess(snapshot))
    status = attrs.evolve(status, **snapshot.reports.get(STATUS_REPORT, {}))
    elapsed = format_duration(max(time.time() - checkpoint.expanduser().stat().st_mtime, 0))
    lines = [f"The run has not ended. Its last commit was {elapsed} ago.", status.format_line()]
    if status.best_log_density is not None:
        lines.append(f"Best point: {result.layout.describe_point(result.best.point)}")
    # Without draws, the table would hold only dashes.
    return "\n".join([*lines, "", str(summary)] if summary.n_draws else lines)


def _export_checkpoint(checkpoint: Path, output: Path, force: bool) -> None:
    result = load(checkpoint)
    if not output.parent.is_dir():
        raise NotADirectoryError(f"the directory {output.parent} does not exist")
    if output.exists():
        if output.samefile(checkpoint):
            raise ValueError(
                f"{output} is the checkpoint itself; name another file, such as out.nc"
            )
        with output.open("rb") as file:
            if not force and file.read(len(_HDF5_MAGIC)) not in (b"", _HDF5_MAGIC):
                raise ValueError(f"{output} exists and is not netCDF; --force replaces it")
    tree = result.to_xarray()
    import_optional("h5netcdf", "xarray")
    # An export that fails must not destroy an earlier one.
    with tempfile.TemporaryDirectory(dir=output.parent) as directory:
        temporary_path = Path(directory, output.name)
        tree.to_netcdf(temporary_path, engine="h5netcdf")
        temporary_path.replace(output)


if __name__ == "__main__":
    sys.exit(main())
