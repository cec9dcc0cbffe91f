"""Where a table keeps the parts of a request, as `--column` and `workload.column` say it."""

from txi_backend.errors import InputError

COLUMN_NAMES = (
    *("time", "input_tokens", "output_tokens", "session", "messages"),
    *("prompt", "end_time", "cached_tokens", "user", "model"),
)


def parse_columns(given: object) -> dict[str, str]:
    """The field for each name, from a mapping or from texts of the form NAME=FIELD."""
    if isinstance(given, dict):
        given = [f"{name}={'' if field is None else field}" for name, field in given.items()]
    columns: dict[str, str] = {}
    for text in given if isinstance(given, list | tuple) else [given]:
        name, _, field = (part.strip() for part in str(text).partition("="))
        name = name.lower().replace("-", "_")
        if name not in COLUMN_NAMES or not field:
            raise InputError(
                f"{text!r} names no column; write NAME=FIELD, such as time=created_at, where NAME is one of "
                + ", ".join(COLUMN_NAMES)
            )
        if columns.setdefault(name, field) != field:
            raise InputError(f"the column {name} is given twice; keep one")
    return columns
