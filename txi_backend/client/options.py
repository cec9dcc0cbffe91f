"""TGI's generation keywords, as settings that any dialect can carry."""

from collections.abc import Mapping
from typing import Any

from txi_backend.config.values import Target
from txi_backend.errors import InputError
from txi_backend.protocols.bodies import Sampling, check_sampling, takes_ignore_eos

_ALIASES = {"max_tokens": "max_new_tokens", "stop_sequences": "stop"}
_TYPES: dict[str, tuple[type, ...]] = {
    "max_new_tokens": (int,),
    "temperature": (int, float),
    "top_p": (int, float),
    "top_k": (int,),
    "seed": (int,),
    "stop": (str, list, tuple),
    "do_sample": (bool,),
    "ignore_eos": (bool,),
    "repetition_penalty": (int, float),
    "frequency_penalty": (int, float),
    "extra_body": (dict,),
    # Only TGI's own routes have the rest.
    "typical_p": (int, float),
    "truncate": (int,),
    "return_full_text": (bool,),
    "watermark": (bool,),
    "grammar": (dict,),
    "adapter_id": (str,),
}


def read_options(target: Target, api: str, options: Mapping[str, Any]) -> tuple[int | None, Sampling]:
    """How many tokens to ask for, and how to sample. As in TGI, it is greedy until a sampling keyword is given."""
    given = {_ALIASES.get(name, name): value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in _TYPES:
            raise InputError(f"unknown option {name!r}; use {', '.join(_TYPES)}, or put it in extra_body")
        if not isinstance(value, _TYPES[name]) or isinstance(value, bool) != (_TYPES[name] == (bool,)):
            raise InputError(f"{name} is {value!r}, but must be of type {_TYPES[name][-1].__name__}")
    if given.get("max_new_tokens", 1) < 1 or not given.get("temperature", 0) >= 0:
        raise InputError("max_new_tokens must be 1 or more, and temperature 0 or more")
    if given.get("ignore_eos") and not takes_ignore_eos(target):
        raise InputError(f"{target.engine or 'this server'} has no ignore_eos; drop it")

    tokens, stop, extra = given.pop("max_new_tokens", None), given.pop("stop", ()), given.pop("extra_body", {})
    samples = given.pop("do_sample", False) or bool(given.keys() & {"top_p", "top_k", "typical_p"})
    temperature = given.pop("temperature", 1.0 if samples else 0.0)
    shared = {name: given.pop(name) for name in ("top_p", "top_k", "seed", "ignore_eos") if name in given}
    if api == "native":
        extra = {**extra, "parameters": {**given, **extra.get("parameters", {})}}
    else:
        carried = {"frequency_penalty"} | ({"repetition_penalty"} if target.dialect == "openai" else set())
        if lost := [name for name, value in given.items() if name not in carried and value is not False]:
            raise InputError(f"the {api} route has no {lost[0]}; drop it, or put the server's own field in extra_body")
        names = {"repetition_penalty": "repeat_penalty"} if target.engine == "llamacpp" else {}
        extra = {names.get(name, name): value for name, value in given.items() if name in carried} | extra
    sampling = Sampling(temperature, stop=(stop,) if isinstance(stop, str) else tuple(stop), extra_body=extra, **shared)
    check_sampling(target, api, False, sampling)
    return tokens, sampling
