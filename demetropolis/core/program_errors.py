"""The exceptions of `ExternalProgram`."""


class ProgramError(Exception):
    """One call of an `ExternalProgram` failed. A `Model` rejects the point, and reports it."""


class ProgramSetupError(Exception):
    """An `ExternalProgram` cannot be started, or all of its first calls failed. It ends a run."""
