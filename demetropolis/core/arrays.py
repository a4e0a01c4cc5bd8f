"""Array types and small helpers that every layer uses."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Any dtype, because NumPy's stubs lose track of it in most arithmetic.
Array: TypeAlias = NDArray[Any]
Rng: TypeAlias = np.random.Generator


def make_read_only_view(array: Array) -> Array:
    """Return a read-only view of `array`, so that user code cannot modify it."""
    view = array.view()
    view.setflags(write=False)
    return view
