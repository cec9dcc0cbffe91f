"""What a user adds to best.yaml is never lost."""

import pytest

from txi_backend.measuring.store.best_file import replace_best

OLD, NEW = b"server:\n  model: a\n", b"server:\n  model: b\n"
EDITS = {
    "inside": lambda text: text.replace(b"server:\n", b"server:\n  served_name: mine\n"),
    "at the end": lambda text: text + b"label: mine\n",
    "rewritten": lambda text: b"label: mine\r\n",
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("text", [OLD, NEW, None])
def test_an_edit_survives(tmp_path, edit, text):
    best = tmp_path / "best.yaml"
    (tmp_path / "best-earlier-1.yaml").write_bytes(b"older")
    replace_best(tmp_path, OLD)
    best.write_bytes(edited := edit(best.read_bytes()))
    moved = replace_best(tmp_path, text)
    assert (moved or best).read_bytes() == edited and (tmp_path / "best-earlier-1.yaml").read_bytes() == b"older"
    assert best.exists() == bool(text) and (text != NEW or best.read_bytes().startswith(NEW))


def test_a_file_without_edits_leaves_no_copy(tmp_path):
    assert [replace_best(tmp_path, text) for text in (OLD, NEW, None)] == [None] * 3 and not list(tmp_path.iterdir())
