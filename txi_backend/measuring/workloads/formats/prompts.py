"""Prompts as text or as token ids, batches of texts, and a query with its documents."""

from txi_backend.measuring.workloads.cells import plain_name, read_integers, read_json
from txi_backend.measuring.workloads.entries import Cells
from txi_backend.measuring.workloads.formats.beside import completed
from txi_backend.measuring.workloads.formats.entry import Entry, Format, one_by_one
from txi_backend.measuring.workloads.messages import read_text
from txi_backend.measuring.workloads.row import Row


def _has_ids(entry: Entry) -> bool:
    _, prompt = entry.parts.get("text", ("", None))
    return "ids" in entry.parts or (isinstance(prompt, list) and type(prompt[0]) is int)


def _read_ids(entry: Entry) -> Row:
    name, ids = entry.parts.get("ids") or entry.parts["text"]
    return completed(Row(entry.line, ids=read_integers(name, ids)), entry, [name])


def _read(entry: Entry) -> Row:
    parts = entry.parts
    name, value = parts.get("text") or parts["texts"]
    texts, used = (value if isinstance(value, list) else [value]) if "text" in parts else [], [name]
    if "texts" in parts:
        key, more = parts["texts"]
        more = read_json(more) if isinstance(entry.values, Cells) else more
        texts, used = [*texts, *(more if isinstance(more, list) else [more])], [name, key]
    elif isinstance(value, str) and plain_name(name) != "prompt":  # A prompt is whole; a question may have other parts.
        beside = {plain_name(k): k for k, text in entry.values.items() if isinstance(text, str) and text and k != name}
        before = [beside[key] for key in ("context", "passage") if key in beside]
        after = [beside[key] for key in ("input", "question") if key in beside and plain_name(name) == "instruction"]
        used = [*before, name, *after]
        texts = ["\n\n".join(entry.values[key] for key in used)]
    row = Row(entry.line, texts=tuple(read_text(name, text) for text in texts))
    if not (row.texts and all(text.strip() for text in row.texts)):
        row.skipped = "with no input"
    return completed(row, entry, used)


TOKEN_IDS = Format("token ids", one_by_one(_read_ids), parts=("ids", "text"), fits=_has_ids)
FORMAT = Format(
    "prompts",
    one_by_one(_read),
    parts=("text", "texts"),
    fits=lambda entry: "text" in entry.parts or "texts" in entry.parts,
)
