"""`txi compare` on two matrices, as Markdown, and with --strict."""

import json

import numpy as np

from tests.support import txi
from tests.support.runs import HOSTILE, slowness, write_run

GATE = ("--fail-on-regression", "5%")


def matrix(folder, requests=400, spread=0.02, **variants):
    """A variant is its slowness, or None if its server did not start."""
    rng = np.random.default_rng(len(folder.name))
    for name, factor in variants.items():
        stages = [(4, factor * slowness(rng, requests, correlation=0, spread=spread))] if factor else []
        failure = {} if factor else {"error": "out of memory", "complete": False, "valid": False}
        write_run(folder / str(rng.integers(10**6)), stages, variant={"server.quantize": name}, **failure)
    return folder


def test_variants_are_paired_by_their_settings(tmp_path):
    a, b = matrix(tmp_path / "a", fp8=1, awq=2), matrix(tmp_path / "bb", awq=2, fp8=1.2, new=1)
    done = txi("compare", a, b, "--json", *GATE)
    verdicts = {row["variant"]: row["verdict"] for row in map(json.loads, done.stdout.splitlines())}
    assert verdicts == {"quantize=fp8": "worse", "quantize=awq": "inconclusive", "quantize=new": "inconclusive"}
    assert done.returncode == 1 and "Regression. quantize=fp8" in done.stderr and "awq" not in done.stderr


def test_a_variant_that_no_longer_starts_is_a_regression(tmp_path):
    done = txi("compare", matrix(tmp_path / "a", fp8=1, awq=1), matrix(tmp_path / "bb", fp8=1, awq=None), *GATE)
    assert done.returncode == 1 and "measured nothing (out of memory)" in " ".join(done.stdout.split())


def test_strict_fails_where_a_regression_cannot_be_ruled_out(tmp_path):
    a, b = matrix(tmp_path / "a", fp8=1, awq=1), matrix(tmp_path / "bb", fp8=1, awq=1, new=1)
    short = matrix(tmp_path / "ccc", 16, 0.2, fp8=1, awq=1)
    assert txi("compare", a, b, "--strict").returncode == 0
    assert txi("compare", short, short, *GATE).returncode == 0
    done = txi("compare", short, short, "--strict")
    assert done.returncode == 1 and "over 5% cannot be ruled out" in done.stderr


def test_markdown_opens_with_the_verdict_and_keeps_text_as_text(tmp_path):
    a, b = matrix(tmp_path / "a", fp8=1, **{HOSTILE: 1}), matrix(tmp_path / "bb", fp8=1, **{HOSTILE: 1.3})
    text = txi("compare", a, b, "--format", "markdown", *GATE).stdout
    assert text.split("\n\n")[1].startswith("**Regression**") and "| TTFT p50 (ms) |" in text
    assert not any(markup in text for markup in ("<img", "\x1b", "[c](x)"))


def test_a_name_pairs_variants_and_one_without_a_common_load_hides_no_other(tmp_path):
    for side, factor, load in (("a", 1, 4), ("b", 1.5, 8)):
        write_run(tmp_path / side / "1", [(4, [factor] * 50)], variant={"name": "prod", "server.seed": load})
        write_run(tmp_path / side / "2", [(load, [1] * 50)], variant={"name": "moved"})
    write_run(tmp_path / "b" / "3", variant={"server.dtype": "half"})
    done = txi("compare", tmp_path / "a", tmp_path / "b", *GATE)
    assert "Regression. prod:" in done.stderr and "B cannot be compared: no load is in both" in done.stdout


def test_matrices_without_a_common_variant_are_refused(tmp_path):
    done = txi("compare", matrix(tmp_path / "a", fp8=1, awq=1), matrix(tmp_path / "bb", x=1, y=1))
    assert done.returncode == 2 and "no variant is in both" in done.stderr
