"""Simulators that are executables."""
