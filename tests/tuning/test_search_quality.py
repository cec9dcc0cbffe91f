"""The search of `txi tune`, in simulated time. grids.jsonl is the output of `python -m benchmarks.tuning`."""

import json
from functools import cache
from pathlib import Path
from statistics import fmean

import pytest

from benchmarks.simulator.quick import closed_loop
from benchmarks.simulator.settings import Settings
from benchmarks.simulator.truth import truth
from benchmarks.tuning import KINDS, LAUNCHES, draw_case, grid_figures, judged, tuned

GRIDS = {row["seed"]: row["grid"] for row in map(json.loads, Path(__file__).with_name("grids.jsonl").open())}


@cache
def results():
    return [judged(draw_case(seed), grid) for seed, grid in GRIDS.items()]


def test_it_comes_within_5_percent_of_the_full_grid_in_9_of_10():
    assert len(results()) >= 20 and {row["kind"] for row in results()} == set(KINDS)
    assert fmean(row["share"] >= 0.95 for row in results()) >= 0.9
    assert max(row["launches"] for row in results()) <= LAUNCHES


def test_it_beats_random_search_with_as_many_launches():
    assert fmean(row["share"] - row["random_share"] for row in results()) > 0.02


def test_it_never_picks_a_set_up_that_is_damaged_or_crashes():
    assert all(row["share"] > 0 and not row["damaged"] for row in results())


def test_the_damaged_set_up_was_tempting():
    trials = tuned(draw_case(9))
    assert max(trials, key=lambda trial: trial.score or 0).outcome == "rejected"


def test_confirming_launches_alternate():
    fresh = [bool(trial.settings) for trial in tuned(draw_case(0)) if trial.confirms]
    assert len(fresh) >= 4 and fresh == [False, True] * (len(fresh) // 2)


@pytest.mark.slow
def test_the_stored_grids_are_those_of_the_simulator():
    assert grid_figures(draw_case(4)) == GRIDS[4]


@pytest.mark.parametrize("settings", [Settings(), Settings(max_num_seqs=16), Settings(gpu_memory_utilization=0.27)])
def test_the_quick_simulation_agrees_with_the_full_one(settings):
    loop, full = closed_loop(settings, 48, (800, 1200), (100, 156), 400, 0), truth(48, "800-1200", "100-156", settings)
    assert loop.tokens_per_s == pytest.approx(full["output_tokens_per_s"], rel=0.05)
    assert sorted(loop.tpot_ms)[len(loop.tpot_ms) // 2] == pytest.approx(full["tpot_ms"]["p50"], rel=0.1)
