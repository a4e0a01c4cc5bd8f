"""Writes a run to a checkpoint file, and reads it back."""
