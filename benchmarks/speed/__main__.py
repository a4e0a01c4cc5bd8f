"""Times every feature through the calls that users make, and prints Markdown tables.

python -m benchmarks.speed [SECTION ...] [--quick]

It needs the `bench` extra. Times are CPU time on one thread, the minimum of several interleaved
repeats. `--quick` shortens every run, to check the script.
"""

import argparse
import importlib
import os
import platform
import warnings
from importlib.metadata import version

# The module of each section's function, `print_<section>`.
SECTIONS = {
    "emcee": "comparison",
    "baselines": "comparison",
    "scaling": "scaling",
    "memory": "scaling",
    "imports": "scaling",
    "samplers": "sampling",
    "models": "sampling",
    "priors": "sampling",
    "options": "sampling",
    "rules": "diagnostics",
    "results": "diagnostics",
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")

    # Before NumPy loads: an idle BLAS thread spins, which would count as CPU time.
    os.environ |= dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    from benchmarks.speed.timing import Clock

    clock = Clock(arguments.quick)
    print(f"Python {platform.python_version()}, NumPy {version('numpy')}, {platform.machine()}")
    for name in arguments.sections or SECTIONS:
        module = importlib.import_module(f"benchmarks.speed.{SECTIONS[name]}")
        with warnings.catch_warnings(action="ignore"):
            getattr(module, f"print_{name}")(clock)


if __name__ == "__main__":
    main()
