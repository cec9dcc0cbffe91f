"""How near a run came to the bound that memory bandwidth puts on one stream."""

import json

import pytest

from tests.support.runs import write_run
from txi_backend.cli.reports import report
from txi_backend.measuring.rebuild import rebuild
from txi_backend.measuring.reports.tables import footnotes
from txi_backend.measuring.store.results import ServerFacts

STAGES = [(8, [2] * 80), (1, [1] * 20)]
"""One stream gets 50 and then 100 tokens/s."""


def run_with(bound, folder, **options):
    server = ServerFacts("vllm", job=options.get("job", "generate"), tokens_per_s_bound=bound)
    return write_run(folder, STAGES, server=server, **options)


def test_every_form_shows_how_near_the_fastest_load_came(tmp_path, capsys):
    run = run_with(400, tmp_path / "run")
    report([run])
    texts = [capsys.readouterr().out]
    for form in ("markdown", "html", "json"):
        report([run], form, tmp_path / form)
        texts += [path.read_text() for path in (tmp_path / form).iterdir()]
    saved = json.loads(texts.pop())
    assert (saved["server"]["tokens_per_s_bound"], saved["share_of_bound"]) == (400, pytest.approx(0.25))
    assert ["100 tokens/s at concurrency 1, 25% of the bound of 400" in text for text in texts] == [True] * 3


@pytest.mark.parametrize(("bound", "options"), [(None, {}), (400, {"job": "embed"}), (400, {"fail_every": 2})])
def test_there_is_no_share_without_a_bound_or_a_valid_stream(tmp_path, bound, options):
    rebuilt = rebuild(run_with(bound, tmp_path, **options))
    assert rebuilt.share_of_bound is None
    assert not any("bound" in line for line in footnotes(rebuilt))
