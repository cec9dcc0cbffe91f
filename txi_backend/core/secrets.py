"""Keeps tokens and keys out of everything that txi prints or saves."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote

MASK = "***"
Hide = Callable[[str], str]
"""Takes a secret that was found, and returns what stands in its place."""

# These two match a name in lower case, with an underscore between its words.
_SECRET_NAME = re.compile(
    r"(^|_)(key|token|secrets?|passwords?|passwd|passphrase|credentials?|auth|authorization|cookie|jwt|bearer)"
    r"($|_(?!id|len|file))"
    r"|(token|secret|password|passwd|(api|access|secret|private|auth|license|master|account)keys?)$"
    r"|(^|_)(pw|(db|pg|admin|root|user|smtp|redis|proxy)pass)$"
    r"|(^|_)(pass|assertion|signature|sig|authentication|creds|dsn|connection_string|webhook_url|(api|access)_keys)$"
    r"|_(pwd|pat|headers)$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)((cache|routing|partition|shard|sort|idempotency|topology|public)_key|(bos|eos|pad|unk|sep|stop)_token"
    r"|pull_secrets)$"
)
_SECRET_TEXT = re.compile(
    r"""hf_[A-Za-z0-9]{20,}|(?<=Bearer )[\w.~+/=-]{8,}"""
    r"""|(?<![\w/-])sk-(?:[a-z0-9]+-){0,2}[A-Za-z0-9]{20}[\w-]*|\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"""
    r"""|(?P<label>api_key\\?["']?[:=] ?(?:Some\(\s*)?\[?\\?["'])[^"'\\]+"""
)
_URL = re.compile(r"""(?<![\w+.-])(?P<scheme>[\w+.-]+)://(?P<rest>(?:(?![,;]\w+(?:=\w+)?://)[^\s"<>])+)""")
_USER_INFO = re.compile(r"(?:[^/?#]+|[^/?#:@]*:(?!\d+[/?#])[^@]+)(?=@(?!sha256:))")
"""What precedes a URL's host. A password may hold an @ or a slash that nobody encoded."""
_NAMES_A_USER = re.compile(r"ssh|sftp|abfs|wasb")
"""Schemes in which a lone word before the @ is a login or a container. Elsewhere it is a token."""
_PARAMETER = re.compile(r"(?<=[?&#;])(?P<name>[\w.%-]+)=(?P<value>[^&#;'\\]+)")
_LOGIN = re.compile(r"^[^\s:/@]+:[^\s/]+(?=@(?!\d+$)[\w.-]+(:\d+)?(/|$))")
"""The user and password of an address without a scheme, as a proxy's often is."""
_NAME = re.compile(r"[\w.-]+")
_PAIR = re.compile(r"""(?<![\w./-])(?P<name>-[\w.-]+(?= +[^\s-])|[\w.-]+(?=\\*["']?[:=](?!//)))\\*["']?[:= ] *""")
_QUOTED_PAIR = re.compile(r"""(?<![\w./-])(?P<name>[\w.-]+)(?:\\*["']: ?|=)(?=\[?\\*["'])""")
_PAIRED = re.compile(
    r"""\[(?P<list>[^\]]+)|(\\*["'])(?P<quoted>.*?)(?<!\\)\2|(?P<bare>(?i:(?:bearer|basic|token) +)?\S+)"""
)
_NUMERIC_SECRET = re.compile(r"pass|pwd|secret|key$", re.IGNORECASE)
"""The secret names whose value counts even if it is a number. Beside `token`, a number is an id or a limit."""
_IN_PLACE_OF_SECRET = re.compile(r"""(^|Bearer |://|[=:] ?|["'\[]|-\w+ )\*{3}($|[@&#;\s"'\\\]])""")
_VARIABLE = re.compile(r"""\b([A-Z][A-Z0-9_]{2,})(?:\\?["']: ?|=)""")
_VALUE = re.compile(r"""\\?(["'])(.*?)\\?\1|()(\S*)""")

_PUBLIC = {"tolerations", "node_selector", "volumes"}
"""Settings whose keys belong to Kubernetes or Docker, and never name a secret."""
_FREE_FORM = {"engine_args", "model_kwargs", "environment", "extra_body", "headers", "slurm", "args", "env"}
"""Settings that txi passes on without knowing their parts, and what a launch makes of them."""
_USERS_TEXT = {
    *("stop", "stop_sequences", "messages", "tools", "response_format", "json_schema", "guided_json", "guided_regex"),
    *("guided_grammar", "guided_choice", "structured_outputs", "grammar", "regex", "ebnf", "prompt", "suffix"),
}
"""Parts of a request that hold the user's own words, whatever their keys are called."""
_TOOL_LOGIN = ("authorization", "headers")
"""The keys of a tool that are no text: with these the server logs in to a remote tool, as to an MCP server."""

_known: set[str] = set()


def is_secret_name(name: str) -> bool:
    """Whether a variable, header or flag of this name holds a secret: `HF_TOKEN`, but not `max-tokens`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-.]", "_", name).lower()
    return bool(_SECRET_NAME.search(_HARMLESS_NAME.sub("", words)))


def _spellings(secret: str | None) -> set[str]:
    """The forms in which a secret may appear. A very short one has none, since hiding it would blank out other text."""
    if not secret or len(secret) < 6:
        return set()
    # TGI and TEI log their key as a quoted string, and a JSON log quotes that again.
    quoted = json.dumps(secret)[1:-1]
    return {secret, quoted, json.dumps(quoted)[1:-1]}


def remember(*secrets: str | None) -> None:
    """Have `mask` hide these from now on."""
    for secret in secrets:
        _known.update(_spellings(secret))


def remembered() -> list[str]:
    """What `mask` hides, for another process of txi's to `remember`."""
    return sorted(_known)


def _without(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def _hide(secret: str) -> str:
    return MASK


def _mask_urls(text: str, hide: Hide = _hide, *, long_values: bool = False) -> str:
    """The text without the credentials and signatures in its URLs. `long_values` count whatever their names."""

    def parameter(found: re.Match[str]) -> str:
        name, value = found["name"], found["value"]
        is_secret = is_secret_name(name) or name == "code" or (long_values and len(value) >= 32)
        return f"{name}={hide(value) if is_secret else value}"

    def url(found: re.Match[str]) -> str:
        scheme, rest = found["scheme"], found["rest"]
        user = _USER_INFO.match(rest)
        if user and (":" in user[0] or not _NAMES_A_USER.search(scheme)):
            rest = hide(user[0]) + rest[user.end() :]
        return f"{scheme}://{_PARAMETER.sub(parameter, rest)}"

    return _URL.sub(url, text) if "://" in text else text


def mask_shapes(text: str) -> str:
    """The text without anything shaped like a token."""
    return _SECRET_TEXT.sub(lambda found: (found["label"] or "") + MASK, _mask_urls(text))


def mask(text: str) -> str:
    """The text without remembered secrets, or anything shaped like a token."""
    remember(os.environ.get("HF_TOKEN"))
    return mask_shapes(_without(text, _known))


def log_masker() -> Callable[[str], str]:
    """A function that masks a line of a server's log, which may show any variable that the server inherited.

    Those values are hidden in logs only: a password such as `postgres` may be an ordinary word in a config.
    """
    values = [value for name, value in os.environ.items() if is_secret_name(name) and not os.path.exists(value)]  # noqa: PTH110
    inherited = {spelling for value in values for spelling in _spellings(value)}
    return lambda line: _mask_pairs(_mask_variables(mask(_without(line, inherited))), _QUOTED_PAIR)


def _mask_variables(line: str) -> str:
    """Mask variables by their names, since the server may have been started with another environment than ours."""
    for name in reversed(list(_VARIABLE.finditer(line))):
        if is_secret_name(name[1]) and (value := _VALUE.match(line, name.end())):
            whole_line = name.start() == 0 and not value[1]  # As `env` prints it, the value may hold spaces.
            start, end = (name.end(), len(line)) if whole_line else value.span(2 if value[1] else 4)
            line = line[:start] + MASK + line[end:] if end > start else line
    return line


def mask_args(args: Iterable[str], hide: Hide = _hide) -> list[str]:
    """Command-line words or `NAME=value` entries, without the values of secret names or the secrets inside others."""
    masked, hidden = [], None
    for word in args:
        name, equals, value = word.partition("=")
        if hidden is not None and not word.startswith("-" if hidden else "--"):
            masked.append(hide(word))
            hidden += 1
            continue
        if equals and _NAME.fullmatch(name):
            masked.append(f"{name}={hide(value) if is_secret_name(name) else mask_value(value, hide)}")
        else:
            masked.append(mask_value(word, hide))
        hidden = 0 if word.startswith("-") and _NAME.fullmatch(word) and is_secret_name(word) else None
    return masked


def mask_value(text: str, hide: Hide = _hide) -> str:
    """A setting's text without its secrets. It may hold settings of its own: as JSON, as pairs, or in a URL."""
    if text.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            tree = json.loads(text)
            masked = _mask_node(tree, _Place(is_free_form=True), hide)
            return mask(text) if masked == tree else json.dumps(masked)
    text = _LOGIN.sub(lambda found: hide(found[0]), _mask_urls(text, hide, long_values=True))
    return mask(text if "{%" in text else _mask_pairs(text, _PAIR, hide))  # A template's variables are no settings.


def _mask_pairs(text: str, pattern: re.Pattern[str], hide: Hide = _hide) -> str:
    """The text without the value that follows each secret name."""
    parts, at = [], 0
    for pair in pattern.finditer(text):
        if pair.start() >= at and is_secret_name(pair["name"]) and (value := _PAIRED.match(text, pair.end())):
            start, end = value.span(value.lastgroup or 0)
            parts += [text[at:start], hide(text[start:end])]
            at = end
    return "".join([*parts, text[at:]])


class _Place(NamedTuple):
    """What the keys that lead to a value say about it."""

    by_name: bool = True
    is_free_form: bool = False
    is_secret: bool = False


def mask_tree(value: Any, *, by_name: bool = True) -> Any:
    """JSON-like data without secrets. A key may be a dotted path, as in a matrix's settings."""
    return _mask_node(value, _Place(by_name), _hide)


def remember_within(settings: Any) -> None:
    """Remember the secrets at any depth of these settings, so that they stay hidden in any text made of them."""

    def hide(secret: str) -> str:
        # A server may quote it without its scheme or its user, without what follows it in a list, or decoded.
        password = re.sub(r"^(?i:bearer|basic|token) +|^[^:]*:", "", secret)
        remember(secret, password, unquote(password), re.split("[,;&]", secret)[0])
        return MASK

    _mask_node(settings, _Place(), hide)


def _mask_node(value: Any, place: _Place, hide: Hide) -> Any:
    if isinstance(value, dict):
        return {
            mask_shapes(key) if isinstance(key, str) else key: _mask_entry(_path(key, value), entry, place, hide)
            for key, entry in value.items()
        }
    if isinstance(value, list | tuple):
        if place.by_name and not place.is_secret and all(isinstance(entry, str) for entry in value):
            return mask_args(value, hide) if place.is_free_form else list(map(mask, value))
        return [_mask_node(entry, place, hide) for entry in value]
    if not isinstance(value, str):
        return value
    if place.is_secret:
        return hide(value)
    return mask_value(value, hide) if place.by_name and place.is_free_form else mask(value)


def _path(key: Any, mapping: dict[Any, Any]) -> list[str]:
    """The names that a key stands for. In `{name: TOKEN, value: ...}`, the value goes by the name beside it."""
    return str(mapping.get("name", key) if key == "value" else key).split(".")


def _mask_entry(path: list[str], value: Any, place: _Place, hide: Hide) -> Any:
    if place.by_name and path[-1] == "tools" and isinstance(value, list | tuple):
        value = [_mask_login(tool, hide) if isinstance(tool, dict) else tool for tool in value]
    by_name = place.by_name and _PUBLIC.isdisjoint(path) and _USERS_TEXT.isdisjoint(path)
    is_free_form = place.is_free_form or not _FREE_FORM.isdisjoint(path)
    # A report has sections with such names too, so only a setting's name makes all that lies below it secret.
    names = path if is_free_form else () if isinstance(value, dict) else path[-1:]
    is_secret = (place.is_secret and is_free_form) or (by_name and any(map(is_secret_name, names)))
    if is_secret and is_free_form and type(value) is int and _NUMERIC_SECRET.search(path[-1]):
        return hide(str(value))
    return _mask_node(value, _Place(by_name, is_free_form, is_secret), hide)


def _mask_login(tool: dict[Any, Any], hide: Hide) -> dict[Any, Any]:
    login = {key: tool[key] for key in _TOOL_LOGIN if key in tool}
    return {**tool, **_mask_node(login, _Place(is_free_form=True), hide)}


def masked_settings(value: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted names of the settings that hold the mask, as in a saved config."""
    if isinstance(value, dict):
        for key, entry in value.items():
            yield from masked_settings(entry, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from masked_settings(entry, path)
    elif isinstance(value, str) and MASK in value:
        # Three stars are Markdown too, so in a request's body they count only in the place of a secret.
        is_login = any(outer == "tools" and key in _TOOL_LOGIN for outer, key in pairwise(path))
        in_place_of_secret = (is_login or _USERS_TEXT.isdisjoint(path)) and _IN_PLACE_OF_SECRET.search(value)
        if "extra_body" not in path or in_place_of_secret:
            yield ".".join(path)
