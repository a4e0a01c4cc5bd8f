"""Measures each rule's false stops on unconverged chains, and its overshoot on converged ones.

    python -m benchmarks.calibration [runs]

Chains are simulated in bulk, and passed to each rule by the monitor that `sample` uses, on its
schedule. There are 4 chains of two quantities. The first is always stationary: a standard normal
autoregression with an autocorrelation time of 20. The scenario sets the second.
"""

import sys
from types import SimpleNamespace

import numpy as np
from scipy.signal import lfilter

import demetropolis as dm
from demetropolis.stopping.monitor import check_rule, get_latest_failed_check
from demetropolis.stopping.series import Series

N_CHAINS, MAX_DRAWS, TAU = 4, 20_000, 20
LAYOUT = dm.Model(lambda x: 0.0, dimension=2).layout
RULES = {
    "Converged()": dm.Converged(),
    "RHat()": dm.RHat(),
    "RHat(1.1)": dm.RHat(1.1),
    "ESS()": dm.ESS(),
    "MCSE()": dm.MCSE(),
    "Coverage()": dm.Coverage(),
    "Geweke()": dm.Geweke(),
}


def simulate_ar1(rng, tau=TAU, start=None):
    """Return AR(1) chains with a standard normal stationary distribution, from it or `start`."""
    rho = (tau - 1) / (tau + 1)
    noise = np.sqrt(1 - rho**2) * rng.standard_normal((N_CHAINS, MAX_DRAWS))
    noise[:, 0] = rng.standard_normal(N_CHAINS) if start is None else start
    return lfilter([1], [1, -rho], noise)


def simulate_stuck_chain(rng):
    """One chain freezes after 50 draws."""
    x = simulate_ar1(rng)
    x[0, 50:] = x[0, 50]
    return x


UNCONVERGED = {
    "drifting": lambda rng: simulate_ar1(rng) + np.arange(MAX_DRAWS) / 1000,
    "stuck": simulate_stuck_chain,
    "slow, started together": lambda rng: simulate_ar1(rng, 10 * MAX_DRAWS, start=2.0),
    "separate modes": lambda rng: simulate_ar1(rng) + np.array([[0], [0], [0], [6]]),
}
CONVERGING = {
    "stationary": simulate_ar1,
    "started 10 sd out": lambda rng: simulate_ar1(rng, start=10.0),
}


def simulate_scenario(scenario, rng):
    return np.stack([simulate_ar1(rng), scenario(rng)], axis=2)


def find_stopping_length(rule, draws):
    """Return the draws per chain at which `rule` stops; None if it exceeds `MAX_DRAWS`."""
    model, state = SimpleNamespace(layout=LAYOUT), SimpleNamespace(accepted=[1])
    n, checks = 1, {}
    while n <= MAX_DRAWS:
        run = SimpleNamespace(
            iteration=n, draws=draws[:, :n], warming_up=False, model=model, state=state
        )
        decision, checks = check_rule(rule, run, checks)
        if decision is not None:
            return n
        n = get_latest_failed_check(checks).next_check  # until then the monitor does nothing
    return None


def passes_rule(rule, draws):
    """Return True if `draws`, without thinning, satisfy `rule`."""
    return all(
        (finding.progress > 1).all() for finding in rule.findings(Series.of_draws(draws, LAYOUT))
    )


def find_first_passing_length(rule, draws, stop):
    """Return the first length that passes: to within 2% near `stop`, and 10% well before it."""
    fractions = np.concatenate([0.8 * 0.9 ** np.arange(50, 0, -1), np.arange(0.8, 0.99, 0.02)])
    lengths = [n for n in (stop * fractions).astype(int) if n >= rule.min_draws]
    return next((n for n in lengths if passes_rule(rule, draws[:, :n])), stop)


def print_table(columns):
    print(f"\n| rule | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name in RULES:
        print(f"| `{name}` | {' | '.join(cells[name] for cells in columns.values())} |", flush=True)


def main(n_runs=200):
    rng = np.random.default_rng(1)
    columns = {}
    for title, scenario in UNCONVERGED.items():
        runs = (simulate_scenario(scenario, rng) for _ in range(n_runs))
        stops = [
            [find_stopping_length(r, draws) is not None for r in RULES.values()] for draws in runs
        ]
        columns[title] = dict(zip(RULES, (f"{s:.1%}" for s in np.mean(stops, 0)), strict=True))
    print(f"False stops within {MAX_DRAWS:,} draws per chain, in {n_runs} runs")
    print_table(columns)

    for title, scenario in CONVERGING.items():
        rows_by_rule = {name: [] for name in RULES}
        for _ in range(n_runs):
            draws = simulate_scenario(scenario, rng)
            for name, rule in RULES.items():
                if stop := find_stopping_length(rule, draws):
                    overshoot = stop / find_first_passing_length(rule, draws, stop) - 1
                    error = draws[:, :stop, 1].mean()
                    rows_by_rule[name].append(
                        (stop, overshoot, error, passes_rule(rule, draws[:, :stop]))
                    )
        columns = {}
        for name, rows in rows_by_rule.items():
            stop, overshoot, error, passed = np.transpose(rows)
            cells = {
                "stopped": f"{len(rows)}",
                "all draws pass": f"{passed.sum():.0f}",
                "median length": f"{np.median(stop):,.0f}",
                "overshoot, median": f"{np.median(overshoot):.0%}",
                "overshoot, 90% quantile": f"{np.quantile(overshoot, 0.9):.0%}",
                "RMS error of the mean": f"{np.sqrt(np.mean(error**2)):.3f}",
            }
            for heading, cell in cells.items():
                columns.setdefault(heading, {})[name] = cell
        print(f"\n{title}")
        print_table(columns)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
