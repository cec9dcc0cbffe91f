"""Logins to remote tools, and secret names that are written as one word."""

import pytest

from txi_backend.core.secrets import MASK, is_secret_name, mask_tree, masked_settings


def _config(tool: dict[str, object]) -> dict[str, object]:
    return {"workload": {"extra_body": {"tools": [tool]}}}


@pytest.mark.parametrize("login", [{"authorization": "opensesame"}, {"headers": {"X-Api-Key": "opensesame"}}])
def test_a_remote_tools_login_is_masked_and_asked_for_again(login: dict[str, object]) -> None:
    masked = mask_tree(_config({"type": "mcp", **login}))
    assert "opensesame" not in str(masked)
    assert list(masked_settings(masked))


def test_a_tools_schema_is_kept() -> None:
    schema = {"properties": {"authorization": {"type": "string", "default": MASK}}}
    config = _config({"type": "function", "function": {"name": "log_in", "parameters": schema}})
    assert mask_tree(config) == config
    assert not list(masked_settings(config))


def test_secret_names_in_one_word() -> None:
    assert all(map(is_secret_name, ("DBPASS", "accountkey", "pw", "REDIS_PW")))
    assert not any(map(is_secret_name, ("bypass", "PGPASSFILE", "multipass")))
