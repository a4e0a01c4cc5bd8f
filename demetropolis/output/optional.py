"""Optional packages, imported when first used."""

import importlib
from types import ModuleType


def import_optional(module: str, extra: str | None) -> ModuleType:
    """Import `module`, or raise an ImportError that says how to install it or our `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        with_extra = f'`pip install ".[{extra}]"` in a checkout of demetropolis, or '
        raise ImportError(
            f"this needs {package}, which could not be imported ({error}). "
            f"Run {with_extra if extra else ''}`pip install {package}`.",
            name=package,
        ) from error
