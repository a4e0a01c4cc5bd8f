"""The sets of targets. Each maps a target's name to the function that builds it."""

from benchmarks.suite.further import FURTHER_TARGETS
from benchmarks.suite.held_out import HELD_OUT_TARGETS
from benchmarks.suite.simulators import SIMULATOR_TARGETS
from benchmarks.suite.targets import CORE_TARGETS

TARGET_SETS = {
    "core": CORE_TARGETS,
    "further": FURTHER_TARGETS,
    "held-out": HELD_OUT_TARGETS,
    "simulators": SIMULATOR_TARGETS,
}
ALL_TARGETS = {name: build for targets in TARGET_SETS.values() for name, build in targets.items()}
