"""Density estimation: normalized densities that are fitted to posterior draws and can be sampled.

`fit` is the entry point. It selects, for each mode, a mixture of Student t distributions under
bijectors (`student_mixture`, `model_selection`), then adds a regression surrogate of the remaining
log density ratio (`surrogate`) and a classifier of the support (`support_classifier`).
"""
