"""Independent proposals that an emulator of the simulator selects."""

from typing import Any

import attrs

from demetropolis.density.student_mixture import Shape
from demetropolis.emulation.likelihood import OutputLikelihood
from demetropolis.emulation.posterior import EmulatedPosterior, EmulatedShape
from demetropolis.moves.independence import Independence


@attrs.frozen
class EmulatedIndependence(Independence):
    """`Independence`, with the emulator that `Emulation` has trained as its surrogate.

    The emulator selects each proposal among up to 512 draws from the fitted density, and the
    simulator accepts or rejects it. 2% of the proposals ignore the emulator. Without an emulator
    this move is `Independence`.
    """

    _model: Any = attrs.field(default=None, kw_only=True, repr=False, eq=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled result must not need the model, without which the emulator cannot work.
        shape = self.shape
        return type(self), (shape.fitted if isinstance(shape, EmulatedShape) else shape,)

    def prepare(self, model: Any) -> "EmulatedIndependence":
        return attrs.evolve(self, model=model)

    def with_emulators(
        self, density: Shape, posterior: EmulatedPosterior
    ) -> "EmulatedIndependence":
        """Return the move that selects among draws from `density` by `posterior`."""
        shape = EmulatedShape.from_parts(density, posterior, OutputLikelihood(self._model))
        return attrs.evolve(self, shape=shape)
