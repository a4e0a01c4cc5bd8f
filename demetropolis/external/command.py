"""Validates a program's command, and resolves its relative paths for a run directory."""

import numbers
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from demetropolis.core.program_errors import ProgramSetupError

_SCRIPT_SUFFIXES = frozenset({".py", ".r", ".jl", ".m", ".sh", ".pl", ".rb", ".js", ".jar"})
_EXECUTABLE_SUFFIXES = frozenset({"", ".exe", ".x"})


def read_command(command: Any) -> tuple[str, ...]:
    """Return `command`, a sequence of arguments or the executable alone, as strings."""
    if isinstance(command, str) and len(command.split()) > 1:
        raise TypeError(
            f'command must be a list of arguments, such as ["./model", "input.txt"], because no '
            f"shell splits it; got {command!r}"
        )
    arguments = [command] if isinstance(command, str | os.PathLike) else command
    if not (
        isinstance(arguments, Sequence)
        and arguments
        and all(isinstance(item, str | os.PathLike | numbers.Real) for item in arguments)
    ):
        raise TypeError(f"command must be a non-empty list of strings and paths; got {command!r}")
    return tuple(str(os.fspath(a) if isinstance(a, os.PathLike) else a) for a in arguments)


def resolve_command(
    command: Sequence[str], run_directory: Path, base_directories: Sequence[Path]
) -> list[str]:
    """Return `command` with absolute paths for the programs that it names.

    Args:
        command: The executable and its arguments.
        run_directory: The working directory of the call, with its input files.
        base_directories: Where to look for programs that are not in `run_directory`.
    """
    executable, *arguments = command
    return [
        _find_executable(executable, run_directory, base_directories),
        *(_resolve_argument(argument, run_directory, base_directories) for argument in arguments),
    ]


def _find_executable(name: str, run_directory: Path, base_directories: Sequence[Path]) -> str:
    name = os.path.expanduser(name)
    local_path, *other_paths = [str(path / name) for path in (run_directory, *base_directories)]
    is_bare_name = not os.path.dirname(name)  # only such a name is looked up in PATH
    candidates = [local_path, *([name] if is_bare_name else []), *other_paths]
    for candidate in candidates:
        if found := shutil.which(candidate):
            return os.path.abspath(found)
        if candidate != name and not is_bare_name and os.path.isfile(candidate):
            break  # a later candidate would be another program than the one that was named
    if any(os.path.isfile(path) for path in (local_path, *other_paths)):
        raise ProgramSetupError(
            f"command: {name!r} is not executable. Set its execute permission (chmod +x), or name "
            "its interpreter first."
        )
    locations = ["the template", *(["PATH"] if is_bare_name else []), *map(str, base_directories)]
    searched = "" if os.path.isabs(name) else f" in {' or '.join(locations)}"
    raise ProgramSetupError(f"command: the executable {name!r} was not found{searched}.")


def _resolve_argument(argument: str, run_directory: Path, base_directories: Sequence[Path]) -> str:
    """Return the path of a program that an interpreter or launcher runs, else `argument`.

    A data file is never resolved: concurrent calls would share it, and it may be an output.
    """
    suffix = os.path.splitext(argument)[1].lower()
    is_script = suffix in _SCRIPT_SUFFIXES
    is_program_path = argument.startswith(("./", "../")) and suffix in _EXECUTABLE_SUFFIXES
    if not (is_script or is_program_path) or os.path.isfile(run_directory / argument):
        return argument
    for directory in base_directories:
        path = directory / argument
        if os.path.isfile(path) and (is_script or os.access(path, os.X_OK)):
            return str(path)
    return argument
