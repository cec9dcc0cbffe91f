"""The server's environment: nothing of the host's enters a container unless the user names it."""

import re
from collections.abc import Mapping, Sequence

from txi_backend.config.secrets import is_secret_name, mask
from txi_backend.config.values import Notice
from txi_backend.errors import InputError
from txi_backend.serving.devices.selection import VISIBILITY_VARIABLES
from txi_backend.serving.engines.base import Draft, Engine

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def forward(entries: Sequence[str], environ: Mapping[str, str], engine: Engine, draft: Draft) -> dict[str, str]:
    """Put the user's variables over the draft's, and return the secret ones instead."""
    secrets = {}
    for position, entry in enumerate(entries, 1):
        name, equals, given = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in given:
            raise InputError(f"Entry {position} of environment is not a variable. Write NAME or NAME=value.")
        value = given if equals else environ.get(name)
        if name in VISIBILITY_VARIABLES:
            twice = f"{name} is not forwarded: txi chooses the GPUs, and a second mask would hide them. Use device_ids."
            draft.warnings.append(Notice("visibility_not_forwarded", twice))
        elif value is None:
            draft.warnings.append(Notice("unset_variable", f"environment names {name}, which is not set."))
        elif name == engine.key_variable:
            raise InputError(f"{name} in environment would lock txi out of the server. Give the key as api_key.")
        elif name in draft.owners:
            raise InputError(
                f"environment has {name}, but txi sets that from {draft.owners[name]}. Drop one of the two."
            )
        elif is_secret_name(name) or mask(value) != value:
            draft.env.pop(name, None)
            secrets[name] = value
        else:
            draft.env[name] = value
            draft.reasons.pop(name, None)
    return secrets


def not_inherited(environ: Mapping[str, str], engine: Engine) -> tuple[str, ...]:
    """The host's variables that would change a process's GPUs or flags."""
    return tuple(
        sorted(name for name in environ if name in VISIBILITY_VARIABLES or re.fullmatch(engine.reads_env, name))
    )
