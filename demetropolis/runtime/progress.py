"""The progress bar."""

import io
import sys
from typing import Any

from demetropolis.runtime.status import RunStatus

_REDRAW_INTERVAL_SECONDS = 0.2  # empirical: smooth, at a negligible cost
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:6}| {elapsed}{postfix}"
_UNKNOWN_LENGTH_FORMAT = "{desc} {elapsed}{postfix}"


def get_redraw_interval() -> float:
    """Return the minimum number of seconds between redraws of the bar."""
    return _REDRAW_INTERVAL_SECONDS


def is_interactive() -> bool:
    """Whether the process is interactive: `sys.stderr` is a terminal, or it runs in a notebook."""
    if "ipykernel" in sys.modules:
        return True
    try:
        return bool(sys.stderr.isatty())
    except (AttributeError, OSError, ValueError):  # None, a logger's adapter, or a closed file
        return False


class ProgressBar:
    """Shows a `RunStatus` on one line of stderr, with a bar if the length of its phase is known."""

    def __init__(self) -> None:
        from tqdm import tqdm  # tqdm.auto warns in notebooks that lack ipywidgets

        self._stream = io.StringIO() if sys.stderr is None else sys.stderr  # None under pythonw
        self._bar: Any = tqdm(total=1.0, bar_format="{desc}", dynamic_ncols=True, file=self._stream)

    def show_status(self, status: RunStatus) -> None:
        """Redraw the line. A narrow terminal cuts off its end."""
        details = status.list_details(is_brief=True)
        if status.unmet_criterion is not None:
            details.append(status.unmet_criterion)
        bar = self._bar
        bar.bar_format = _UNKNOWN_LENGTH_FORMAT if status.fraction_done is None else _BAR_FORMAT
        bar.n = status.fraction_done or 0.0
        bar.set_description_str(status.phase, refresh=False)
        bar.set_postfix_str(", ".join(details))

    def write_line(self, line: str) -> None:
        """Write `line` above the bar, from any thread."""
        self._bar.write(line, file=self._stream)

    def close(self) -> None:
        """Leave the last status on the screen."""
        self._bar.close()
