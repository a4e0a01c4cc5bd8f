"""The transform of format 1 checkpoints, which uses every finite bound, however distant."""

import copy

from demetropolis.model.model import Model


def transform_distant_bounds(model: Model) -> Model:
    """Return a copy of `model`, with the same posterior, in format 1's coordinates."""
    prior = copy.copy(model._prior)
    transform = prior.transform = prior.transform.include_distant_bounds()
    model = copy.copy(model)
    object.__setattr__(model, "_prior", prior)
    object.__setattr__(model, "transformed", not transform.is_identity)
    return model
