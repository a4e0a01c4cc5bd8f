"""The progress bar."""

import io
import sys

import pytest

import demetropolis as dm
from demetropolis.runtime import progress


def test_bar_shows_each_phase_and_keeps_draws(
    build_named_model, build_custom_ensemble, assert_equal_results, capsys, monkeypatch
):
    monkeypatch.setattr(progress, "_REDRAW_INTERVAL_SECONDS", 0)
    result = dm.sample(
        build_named_model(), build_custom_ensemble(), 10, warmup=4, rng=1, progress=True
    )
    shown = capsys.readouterr()
    assert not shown.out
    for text in ("warm-up  50%", "sampling  30%", "sampling 100%", "% accepted"):
        assert text in shown.err
    assert " 16 evaluations" in shown.err  # within the stage, before any generation
    assert f"{result.n_evaluations} evaluations" in shown.err.split("\r")[-1]
    assert_equal_results(
        result, dm.sample(build_named_model(), build_custom_ensemble(), 10, warmup=4, rng=1)
    )


def test_bar_shows_unmet_criterion(build_named_model, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_REDRAW_INTERVAL_SECONDS", 0)
    until = dm.ESS(10_000) | dm.MaxIterations(200)
    dm.sample(build_named_model(), dm.demc_zs(search=None), until, warmup=50, rng=1, progress=True)
    assert "10,000" in capsys.readouterr().err


@pytest.mark.parametrize("terminal", [False, True])
def test_default_bar_requires_terminal(build_named_model, capsys, monkeypatch, terminal):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    dm.sample(build_named_model(), dm.demc_zs(search=None), 5, warmup=0)
    assert ("sampling" in capsys.readouterr().err) == terminal


class WriteOnlyStream:
    text = ""

    def write(self, text):
        self.text += text


@pytest.mark.parametrize("show_bar", [None, True])
@pytest.mark.parametrize("create_stream", [WriteOnlyStream, lambda: None])
def test_stderr_without_isatty_is_not_terminal(gaussian, monkeypatch, create_stream, show_bar):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys, "stderr", stream := create_stream())
    result = dm.sample(gaussian(2), dm.demc_zs(search=None), 5, warmup=0, progress=show_bar)
    assert result.draws.shape[1] == 5
    assert stream is None or ("sampling" in stream.text) == bool(show_bar)


def test_closed_stderr_is_not_terminal(gaussian, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sys.stderr.close()
    assert dm.sample(gaussian(2), dm.demc_zs(search=None), 5, warmup=0).draws.shape[1] == 5
