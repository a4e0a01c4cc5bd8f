"""Evaluates the model, in this process or on workers."""
