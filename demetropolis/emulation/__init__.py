"""Emulates the outputs of a `SimulatorModel`, to find and explore its posterior in few calls."""
