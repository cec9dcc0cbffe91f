"""Configs as people type and paste them."""

import pytest

from txi_backend.config.reading import parse_value, read_file
from txi_backend.config.run import RunConfig
from txi_backend.errors import InputError


def test_a_choice_may_be_typed_in_any_case():
    server = {"model": "Acme/LLM", "engine": "VLLM", "runtime": "Docker", "device": "CUDA", "dtype": "BFloat16"}
    run = RunConfig(server=server, workload={"api": "Chat"}, load={"arrival": "Poisson"}, preset="RAG")
    assert (run.server.engine, run.server.runtime, run.server.device) == ("vllm", "docker", "cuda")
    assert (run.server.model, run.server.dtype, run.workload.api, run.preset) == ("Acme/LLM", "bfloat16", "chat", "rag")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a.yaml", "\xa0\xa0model: m"),
        ("a.yaml", "  model:\xa0m"),
        ("a.yaml", "  model: m\xa0"),
        ("a.yaml", "  -\u202fm"),
        ("a.toml", 'model\xa0= "m"'),
        ("a.json", '\xa0"model": "m"'),
    ],
)
def test_a_space_that_is_none_is_named_with_its_line(tmp_path, name, line):
    (tmp_path / name).write_text(f"server:\n{line}\n")
    with pytest.raises(InputError, match=r"line 2: .*no-break space"):
        read_file(tmp_path / name)


@pytest.mark.parametrize("text", ["0123456", "1234e56", "0x1F", "2024-01-01", "1:30", "off", ".nan", "="])
def test_a_value_that_may_be_an_id_stays_text(text):
    assert parse_value(f"[{text}, 0, 0.5, 1e-3, 1_000]") == [text, 0, 0.5, 0.001, 1000]


def test_a_repeated_key_is_named_without_its_values(tmp_path):
    (tmp_path / "a.yaml").write_text("server:\n  api_key: hunter22\n  api_key: hunter23\n")
    with pytest.raises(InputError, match="line 3: 'api_key' is given twice") as error:
        read_file(tmp_path / "a.yaml")
    assert "hunter" not in str(error.value)


def test_a_no_break_space_inside_a_value_or_a_comment_is_text(tmp_path):
    (tmp_path / "a.yaml").write_text("# a\xa0note\nlabel: run\xa0two\nother: 'a\xa0'\n")
    assert read_file(tmp_path / "a.yaml") == {"label": "run\xa0two", "other": "a\xa0"}


def test_a_byte_that_does_not_decode_is_named_with_its_line(tmp_path):
    (tmp_path / "a.yaml").write_bytes("label: café\n".encode() + b"server: caf\xe9\n")
    with pytest.raises(InputError, match=r"a\.yaml, line 2: the byte 0xE9"):
        read_file(tmp_path / "a.yaml")
