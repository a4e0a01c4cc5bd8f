"""What `SimulatorModel` accepts, what it computes, and what it refuses."""

import dataclasses

import attrs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import demetropolis as dm
from demetropolis.core.errors import ModelError
from demetropolis.noise import Gaussian, LogNormal, NegativeBinomial, NoiseModel, Poisson, StudentT

TIMES = np.arange(1.0, 7.0)
COMPLETE = np.array([2.0, 5, 6, 7, 11, 12])
GAPPY = np.array([2.0, np.nan, np.nan, 7, 11, 12])
DATES = pd.date_range("2020-03-27", periods=6, name="date")
TABLE = pd.DataFrame({"flow": GAPPY, "level": COMPLETE + 1}, DATES)
UNIT_NOISE, AR_NOISE = Gaussian(1.0), Gaussian(1.0, autocorrelation=0.6)


def simulate_line(slope):
    return np.multiply.outer(slope, TIMES)


def simulate_both(slope):
    return {"level": simulate_line(slope) + 1, "flow": simulate_line(slope)}


def build_model(observed=COMPLETE, noise=UNIT_NOISE, simulate=simulate_line, **options):
    parameters = {"slope": dm.Real(-5, 5)}
    return dm.SimulatorModel(
        simulate, parameters=parameters, observed=observed, noise=noise, **options
    )


def evaluate_point(model, *noise_values, slope=2.0):
    return model.call(np.array([[slope, *noise_values]]))


def compute_expected(observed, sd=1.0):
    return np.nansum(stats.norm(2 * TIMES, sd).logpdf(observed))


def test_noise_parameters_follow_inputs_in_signature_order():
    prior = dm.Real(0, 1)
    noise = {"level": Gaussian(prior, autocorrelation=prior), "flow": StudentT(prior, prior, prior)}
    model = build_model(dict(TABLE), noise, simulate_both)
    assert isinstance(model, dm.Model)
    assert model.n_inputs == 1
    assert model.layout.names == (
        "slope", "flow_sd", "flow_degrees_of_freedom", "flow_relative_sd",
        "level_sd", "level_autocorrelation",
    )  # fmt: skip


def test_shared_noise_model_has_parameters_per_series():
    model = build_model(dict(TABLE), Gaussian(dm.Real(0, 9)), simulate_both)
    expected = compute_expected(GAPPY, 2) + compute_expected(COMPLETE, 3)
    assert evaluate_point(model, 2, 3).values == pytest.approx([expected])
    assert model.function(slope=2.0, flow_sd=2, level_sd=3) == pytest.approx(expected)


@pytest.mark.parametrize(
    "observed",
    [
        GAPPY,
        [2, None, None, 7, 11, 12],
        (2, pd.NA, pd.NA, 7, 11, 12),
        pd.DataFrame({"flow": GAPPY}, DATES),
        np.ma.masked_array(COMPLETE.astype(int), np.isnan(GAPPY)),
        pd.Series(GAPPY, DATES, name="flow"),
        pd.Series(GAPPY).astype("Int64"),
        pd.Series([2, pd.NA, None, 7, 11, 12]),
        xr.DataArray(GAPPY, {"date": DATES}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_missing_observations_and_their_outputs_are_ignored(observed):
    model = build_model(observed, Gaussian(dm.Real(0, 9)), lambda slope: slope * TIMES + 0 * GAPPY)
    result = evaluate_point(model, 2)
    assert model.layout.names == ("slope", "noise_sd")
    assert result.values == pytest.approx([compute_expected(GAPPY, 2)])
    assert result.outputs.tolist() == [[2, 8, 10, 12]]
    assert model.likelihood.observed.tolist() == [2, 7, 11, 12]


def test_model_keeps_its_own_copy_of_observations_and_outputs():
    observed, buffer = COMPLETE.copy(), np.empty(6)
    model = build_model(observed, simulate=lambda slope: np.multiply(slope, TIMES, out=buffer))
    observed[:] = 0
    result = model.call(np.array([[2.0], [1.0]]))
    assert result.values[0] == pytest.approx(compute_expected(COMPLETE))
    assert result.outputs[:, 0].tolist() == [2, 1]


@pytest.mark.parametrize("noise", [UNIT_NOISE, dict.fromkeys(TABLE, UNIT_NOISE)], ids=type)
@pytest.mark.parametrize(
    "convert",
    [dict, lambda d: pd.DataFrame(d, DATES), lambda d: np.column_stack([d["flow"], d["level"]])],
    ids=["dict", "DataFrame", "array"],
)
def test_data_frame_columns_are_matched_by_name(noise, convert):
    model = build_model(TABLE, noise, lambda slope: convert(simulate_both(slope)))
    expected = compute_expected(GAPPY) + compute_expected(COMPLETE)
    assert evaluate_point(model).values == pytest.approx([expected])


def test_array_arguments_broadcast_against_observations():
    errors = pd.Series([1, np.nan, np.nan, 2, 3, 4], DATES)
    model = build_model(TABLE["flow"], Gaussian(errors))
    assert evaluate_point(model).values == pytest.approx([compute_expected(GAPPY, errors)])
    expected = compute_expected(GAPPY, 2) + compute_expected(COMPLETE, 3)
    sampled = build_model(TABLE, Gaussian(dm.Real(0, 9, shape=2)), simulate_both)
    assert evaluate_point(sampled, 2, 3).values == pytest.approx([expected])
    by_column = build_model(TABLE, Gaussian(pd.Series({"level": 3, "flow": 2})), simulate_both)
    assert evaluate_point(by_column).values == pytest.approx([expected])


@pytest.mark.parametrize(
    "index",
    [
        pytest.param(DATES, id="dates"),
        pytest.param(DATES.tz_localize("Europe/Berlin"), id="daylight_saving"),
        pytest.param(DATES.to_period(), id="periods"),
        pytest.param(TIMES / 3, id="floats"),
        pytest.param(range(6), id="integers"),
        pytest.param(DATES.date, id="date_objects"),
        pytest.param(DATES.astype(str), id="date_strings"),
        pytest.param([f"2020-0{month}" for month in range(1, 7)], id="month_strings"),
        pytest.param(pd.CategoricalIndex(range(6)), id="categories"),
    ],
)
def test_rows_dropped_from_index_are_gaps_in_autoregression(index):
    is_observed = ~np.isnan(GAPPY)
    observed = pd.Series(GAPPY, index).dropna()
    model = build_model(observed, AR_NOISE, lambda slope: simulate_line(slope)[is_observed])
    steps = TIMES[is_observed]
    joint = stats.multivariate_normal(2 * steps, 0.6 ** np.abs(steps[:, None] - steps))
    assert evaluate_point(model).values == pytest.approx([joint.logpdf(observed)])
    assert evaluate_point(build_model(GAPPY, AR_NOISE)).values == pytest.approx(
        [joint.logpdf(observed)]
    )


def test_ambiguous_date_strings_are_refused_for_autoregression():
    with pytest.raises(ValueError, match=r"ambiguous.*to_datetime"):
        build_model(pd.Series(COMPLETE, DATES.strftime("%d/%m/%Y")), AR_NOISE)


def test_entry_that_is_not_a_number_is_named():
    with pytest.raises(TypeError, match=r"'<0\.5'"):
        build_model(pd.Series(["1"] * 50 + ["<0.5"] + ["2"] * 50))


@pytest.mark.parametrize("has_coordinates", [False, True])
@pytest.mark.parametrize("dimensions", [("time", "well"), ("time", "well", "depth")])
def test_data_arrays_are_matched_by_dimension_name(dimensions, has_coordinates):
    values = np.arange(2.0 ** len(dimensions)).reshape([2] * len(dimensions))
    coordinates = dict.fromkeys(dimensions if has_coordinates else (), range(2))
    observed = xr.DataArray(values, coordinates, dimensions)
    errors = xr.DataArray([1.0, 3.0], dims="time")
    model = build_model(observed, Gaussian(errors), lambda slope: slope * observed.T)
    expected = stats.norm.logpdf(values.T, 2 * values.T, [1, 3]).sum()
    assert evaluate_point(model).values == pytest.approx([expected])
    if has_coordinates:
        with pytest.raises(ModelError, match="along 'time', has the index"):
            evaluate_point(build_model(observed, simulate=lambda slope: observed[::-1]))


@pytest.mark.parametrize("noise", [Poisson(), NegativeBinomial(5)], ids=type)
def test_count_mean_that_undershoots_zero_by_solver_error_is_zero(noise):
    exact, rounded = (
        evaluate_point(build_model([3, 0], noise, lambda slope, last=last: [slope, last]))
        for last in (0.0, -3e-7)
    )
    assert rounded.values == exact.values > -np.inf
    assert not rounded.failures


def test_calendar_months_are_consecutive_steps():
    monthly = pd.Series(COMPLETE, pd.date_range("2020-01-01", periods=6, freq="MS"))
    actual = evaluate_point(build_model(monthly, AR_NOISE)).values
    assert actual == evaluate_point(build_model(COMPLETE, AR_NOISE)).values
    rows = ~np.isnan(GAPPY)
    model = build_model(monthly[rows], AR_NOISE, lambda slope: simulate_line(slope)[rows])
    assert evaluate_point(model).values == evaluate_point(build_model(GAPPY, AR_NOISE)).values


def test_prior_is_truncated_to_valid_values():
    model = build_model(noise=Gaussian(stats.norm(0, 1), autocorrelation=dm.Real()))
    expected = np.log(0.1) + stats.halfnorm.logpdf(0.5) + np.log(0.5)
    points = [[2, 0.5, 0.3], [2, -0.5, 0.3], [2, 0.5, 1.2]]
    assert model.log_prior(points) == pytest.approx([expected, -np.inf, -np.inf])


@pytest.mark.parametrize(
    ("observed", "noise", "message"),
    [
        (COMPLETE, Gaussian(0), "sd must be positive"),
        (COMPLETE, Gaussian(-1, dm.Real(0, 1)), "sd must be finite and not negative; got -1"),
        (COMPLETE, Gaussian(GAPPY), "sd must be finite"),
        (COMPLETE, Gaussian(dm.Real(-2, -1)), "sd: its prior allows no value above 0"),
        (COMPLETE, Gaussian((0.1, 10)), "sd: .* looks like bounds"),
        (COMPLETE, Gaussian(np.ones(5)), r"sd has shape \(5,\)"),
        (COMPLETE, Gaussian(1, autocorrelation=1), "autocorrelation must be above -1 and below 1"),
        (COMPLETE, StudentT(1, 0), "degrees_of_freedom must be above 0"),
        (COMPLETE, NegativeBinomial(0), "dispersion must be above 0"),
        (COMPLETE, LogNormal(0), "sd must be above 0"),
        (COMPLETE, Poisson, "instance of NoiseModel"),
        (COMPLETE - 2, LogNormal(1), "observations must be positive"),
        (COMPLETE - 3, Poisson(), "non-negative integers .* got -1"),
        (COMPLETE + 0.5, NegativeBinomial(1), "non-negative integers .* got 2.5"),
        (COMPLETE * np.inf, UNIT_NOISE, "infinite"),
        (COMPLETE * np.nan, UNIT_NOISE, "no value"),
        (list("abcdef"), UNIT_NOISE, "real numbers"),
        (TABLE["level"], Gaussian(pd.Series(TIMES)), "sd has the index"),
        (pd.Series(COMPLETE, TIMES**1.5), AR_NOISE, "multiples of one step"),
        (TABLE.stack(), AR_NOISE, "several levels"),
        (TABLE["level"][::-1], AR_NOISE, "increases"),
    ],
)
def test_invalid_series_is_refused_by_name_at_construction(observed, noise, message):
    with pytest.raises((TypeError, ValueError), match=f"series 'level'.*{message}"):
        build_model({"flow": GAPPY, "level": observed}, {"flow": UNIT_NOISE, "level": noise})


def test_inconsistent_names_are_refused_at_construction():
    with pytest.raises(ValueError, match="noise lacks 'level' and has the unknown key 'lvl'"):
        build_model(dict(TABLE), {"flow": UNIT_NOISE, "lvl": UNIT_NOISE})
    with pytest.raises(ValueError, match="'chain' has the name of an axis"):
        build_model({"chain": COMPLETE})
    with pytest.raises(TypeError, match="one series 'flow'"):
        build_model(TABLE["flow"], {"flow": UNIT_NOISE})
    with pytest.raises(ValueError, match="'noise_sd', which is the name of a noise parameter"):
        dm.SimulatorModel(
            lambda noise_sd: TIMES,
            parameters={"noise_sd": dm.Real()},
            observed=COMPLETE,
            noise=Gaussian(dm.Real()),
        )


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({"flow": TIMES}, "lacks 'level'"),
        ({"flow": TIMES, "level": TIMES, "depth": TIMES}, "unknown key 'depth'"),
        (TIMES, r"series \['flow', 'level'\]"),
        ({"flow": TIMES, "level": TIMES[:5]}, r"'level' has shape \(5,\), not \(6,\)"),
        ({"flow": TIMES, "level": TIMES[:, None]}, r"'level' has shape \(6, 1\)"),
        ({"flow": TIMES, "level": 1.0}, r"'level' has shape \(\)"),
        ({"flow": TIMES, "level": None}, "'level' must be an array of real numbers"),
        ({"flow": TIMES, "level": TIMES + 0j}, "'level' must be an array of real numbers"),
        ({"flow": TIMES, "level": pd.Series(TIMES, DATES.shift(1))}, "'level' has the index"),
        ({"flow": TIMES, "level": pd.Series(TIMES, DATES[::-1])}, "'level' has the index"),
    ],
)
def test_invalid_output_ends_run_at_first_call(returned, message):
    slopes = []

    def record_call(slope):
        slopes.append(slope)
        return returned

    model = build_model(dict(TABLE), simulate=record_call, reject=(ValueError, TypeError))
    with pytest.raises((TypeError, ValueError, dm.SamplingError), match=message):
        dm.sample(model, rng=1, progress=False)
    assert len(slopes) == 1


@pytest.mark.parametrize(
    ("noise", "value", "cause"),
    [
        (UNIT_NOISE, np.nan, "NaN in the output 'level'"),
        (AR_NOISE, np.inf, "inf in the output 'level'"),
        (Poisson(), -1.0, "a negative value in the output 'level'"),
        (LogNormal(1), -1.0, "a negative value in the output 'level'"),
        (Poisson(), 0.0, None),
    ],
)
def test_invalid_value_in_observed_output_is_failure(noise, value, cause):
    model = build_model(TABLE["level"], noise, lambda slope: np.append(TIMES[:5], value))
    result = evaluate_point(model)
    assert result.values.tolist() == [-np.inf]
    assert result.failures == (((0, cause),) if cause else ())


@pytest.mark.parametrize("nan", [np.nan, np.float32("nan")], ids=type)
def test_single_nan_replaces_all_outputs(nan):
    result = evaluate_point(build_model(dict(TABLE), simulate=lambda slope: nan))
    assert (result.values.tolist(), len(result.failures)) == ([-np.inf], 1)


@pytest.mark.parametrize("vectorized", [False, True])
def test_rejected_exceptions_and_derived_quantities(vectorized):
    def simulate_or_raise(slope):
        if np.any(slope < 0):
            raise ArithmeticError("diverged")
        return simulate_both(slope), {"double": 2 * slope}

    noise = Gaussian(dm.Real(0, 9))
    model = build_model(
        dict(TABLE), noise, simulate_or_raise, vectorized=vectorized, reject=ArithmeticError
    )
    result = model.call(np.array([[-1.0, 1, 1], [2, 2, 3]]))
    expected = compute_expected(GAPPY, 2) + compute_expected(COMPLETE, 3)
    assert result.values == pytest.approx([-np.inf, expected])
    assert result.failures == ((0, "ArithmeticError: diverged"),)
    assert result.derived["double"][1] == 4
    assert np.isnan(result.outputs[0]).all()
    with pytest.raises(ModelError, match="reject="):
        build_model(dict(TABLE), noise, simulate_or_raise, vectorized=vectorized).call(
            -np.ones((1, 3))
        )


@pytest.mark.parametrize(
    "noise",
    [
        Gaussian(dm.Real()),
        Gaussian(1, dm.Real()),
        Gaussian(1, 0.1, dm.Real()),
        StudentT(1, dm.Real()),
        LogNormal(dm.Real()),
        NegativeBinomial(dm.Real()),
    ],
    ids=lambda noise: type(noise).__name__,
)
def test_batched_likelihood_equals_single_calls_exactly(noise):
    model = build_model(GAPPY, noise)
    points = np.random.default_rng(0).uniform(0.1, 0.9, (37, 2))
    result, likelihood = model.call(points), model.likelihood
    batched = likelihood.compute_log_likelihood(result.outputs, points[:, 1:])
    np.testing.assert_array_equal(batched, result.values)
    terms = likelihood.compute_pointwise(result.outputs, points[:, 1:])
    np.testing.assert_allclose(terms.sum(1), result.values)
    draws = likelihood.draw_observations(result.outputs, points[:, 1:], np.random.default_rng(1))
    scale = likelihood.compute_noise_scale(result.outputs, points[:, 1:])
    assert terms.shape == draws.shape == scale.shape == (37, 4)
    assert np.isfinite(draws).all()


class Cauchy(NoiseModel):
    def compute_log_likelihood(self, simulated, observed, scale):
        return stats.cauchy.logpdf(observed, simulated, scale)


class PlainCauchy(Cauchy):
    def __init__(self, scale):
        self.scale, self.label = scale, "not a parameter"


@dataclasses.dataclass(frozen=True)
class DataclassCauchy(Cauchy):
    scale: object


@attrs.frozen
class AttrsCauchy(Cauchy):
    scale: object


@pytest.mark.parametrize("cls", [Cauchy, PlainCauchy, DataclassCauchy, AttrsCauchy])
def test_subclass_declares_parameters_by_signature(cls):
    model = build_model(GAPPY, cls(scale=dm.Real(0, 9)))
    assert model.layout.names == ("slope", "noise_scale")
    expected = np.nansum(stats.cauchy.logpdf(GAPPY, 2 * TIMES, 3))
    assert evaluate_point(model, 3).values == pytest.approx([expected])


def test_subclass_of_gaussian_overrides_its_likelihood():
    class Biased(Gaussian):
        def __init__(self, sd, bias):
            super().__init__(sd)
            self.bias = bias

        def compute_log_likelihood(self, simulated, observed, bias, **parameters):
            return super().compute_log_likelihood(simulated + bias, observed, **parameters)

    model = build_model(pd.Series(GAPPY, TIMES**1.5), Biased(2.0, dm.Real()))
    assert evaluate_point(model, 1.5).values == pytest.approx([compute_expected(GAPPY - 1.5, 2)])


def test_mistakes_in_subclass_are_reported():
    with pytest.raises(TypeError, match="takes 'scale', but the noise model has no such attribute"):
        build_model(noise=Cauchy(width=1))
    with pytest.raises(TypeError, match="shift has a prior"):
        build_model(noise=Cauchy(scale=1, shift=stats.norm()))

    class Summed(NoiseModel):
        def compute_log_likelihood(self, simulated, observed):
            return -np.abs(observed - simulated).sum(-1)

    with pytest.raises(ModelError, match=r"series 'observed'.*returned shape \(1,\), not \(1, 6\)"):
        evaluate_point(build_model(noise=Summed()))
