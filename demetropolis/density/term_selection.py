"""Forward selection of regression terms."""

import math

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.density.weighted_sample import TINY

# Guards against rounding error in the Gram matrix.
_COLLINEARITY_TOLERANCE = 1e-10  # residual variance of a column, relative to its initial one
_MAX_EXPLAINED_FRACTION = 1 - 1e-12


def select_terms(
    gram: Array, response: int, initial: list[int], penalty: Array, ess: float, max_terms: int
) -> list[int]:
    """Select columns for a normal linear regression, by pivoted Cholesky factorization.

    The best remaining column is added while twice its gain in log likelihood exceeds its penalty.

    Args:
        gram: The inner products of all columns, the response included, shape `(k, k)`.
        response: The index of the column to predict.
        initial: The linearly independent columns that are always selected.
        penalty: Each column's penalty, shape `(k,)`; inf excludes a column.
        ess: The effective number of observations.
        max_terms: No column is added beyond this total.

    Returns:
        The indices of the selected columns, in order of selection.
    """
    # Both are conditional on the columns selected so far.
    variance, covariance = gram.diagonal().copy(), gram[response].copy()
    min_variance = _COLLINEARITY_TOLERANCE * variance + TINY
    factor, selected = np.empty((max(max_terms, len(initial)), len(gram))), list(initial)
    for k in range(len(factor)):
        if k == len(selected):
            if variance[response] <= min_variance[response]:
                break
            explained = (variance > min_variance) * covariance**2
            explained /= np.maximum(variance, min_variance)
            fraction = np.minimum(explained / variance[response], _MAX_EXPLAINED_FRACTION)
            gain = -ess * np.log1p(-fraction) - penalty
            if not gain[term := int(gain.argmax())] > 0:
                break
            selected.append(term)
        term = selected[k]
        factor[k] = (gram[term] - factor[:k, term] @ factor[:k]) / math.sqrt(variance[term])
        covariance -= factor[k] * factor[k, response]
        variance -= factor[k] * factor[k]
    return selected
