"""Calibrates an executable, with workers, a timeout and a checkpoint.

The program is examples/external_program/tank, a shell script that reads and writes files, as a
compiled simulator would. Its solver fails where the tank drains too fast. Those points are
rejected, and the summary reports them. If this script is killed, run it again to resume.
"""

from pathlib import Path

import numpy as np

import demetropolis as dm

NOISE_SD = 0.05


def write_input(run_directory, **parameters):
    lines = [f"{name} {value!r}\n" for name, value in parameters.items()]
    (run_directory / "input.txt").write_text("".join(lines))


def read_output(run_directory):
    return np.loadtxt(run_directory / "levels.txt")


simulate = dm.ExternalProgram(
    ["./tank", "input.txt"],
    write_input=write_input,
    read_output=read_output,
    template_directory="external_program",  # beside this script
)

truth = {"inflow": 0.5, "outflow": 0.6}
levels = simulate(**truth)
observed = np.random.default_rng(0).normal(levels, NOISE_SD)


def log_likelihood(inflow, outflow):
    residuals = (observed - simulate(inflow=inflow, outflow=outflow)) / NOISE_SD
    return -0.5 * residuals @ residuals


model = dm.Model(log_likelihood, parameters={"inflow": dm.Real(0, 2), "outflow": dm.Real(0, 3)})
checkpoint = Path("tank.db")
result = dm.sample(model, rng=1, workers=2, timeout=30, checkpoint=checkpoint)
print(result.summary())
print(f"\nTrue values: {truth}")
checkpoint.unlink()  # keep it to extend the run later
