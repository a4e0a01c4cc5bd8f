"""Three difficult posteriors, each sampled by `dm.sample(model)` and drawn over its exact contours.

This is the README's figure: run it in docs/ to regenerate the file.
"""

import numpy as np
from matplotlib.figure import Figure

import demetropolis as dm


def compute_ridge_log_density(x, y):
    return -0.5 * x**2 - 0.5 * ((y - x**2) / 0.4) ** 2


def compute_funnel_log_density(x, y):
    return -0.5 * (y / 1.5) ** 2 - 0.5 * x**2 * np.exp(-y) - 0.5 * y


def compute_bimodal_log_density(x, y):
    narrow = -0.5 * ((x + 4) ** 2 + (y + 4) ** 2) / 0.5**2 - 2 * np.log(0.5)
    broad = -0.5 * ((x - 3) ** 2 + (y - 3) ** 2)
    return np.logaddexp(narrow, broad + np.log(2))


PANELS = [
    ("A curved ridge", compute_ridge_log_density, (-3.2, 3.2), (-1.5, 8)),
    ("A funnel", compute_funnel_log_density, (-9, 9), (-5.5, 4.5)),
    ("Separate modes", compute_bimodal_log_density, (-7, 7), (-7, 7)),
]

figure = Figure(figsize=(8, 2.5), layout="constrained")
for axes, (title, compute_log_density, x_limits, y_limits) in zip(
    figure.subplots(1, 3), PANELS, strict=True
):
    parameters = {"x": dm.Real(-30, 30), "y": dm.Real(-30, 30)}
    result = dm.sample(dm.Model(compute_log_density, parameters=parameters, vectorized=True), rng=1)
    print(f"{title}: {result.n_evaluations:,} evaluations")
    axes.plot(result.flat("x"), result.flat("y"), ".", markersize=2.5, alpha=0.4, mew=0)
    grid = np.meshgrid(np.linspace(*x_limits, 400), np.linspace(*y_limits, 400))
    log_density = compute_log_density(*grid)
    axes.contour(
        *grid, log_density - log_density.max(), [-4.5], colors="k", linewidths=0.6, linestyles="-"
    )
    axes.set(title=title, xlim=x_limits, ylim=y_limits, xticks=[], yticks=[])
figure.savefig("shapes.png", dpi=100)
