"""The `server.slurm` section: how a job is asked for."""

import re
import shlex
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from txi_backend.config.base import Section, parse_duration

_CLOCK = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SETTINGS = {"--time": "time", "-t": "time", "--partition": "partition", "-p": "partition"}
_SETTINGS |= {"--account": "account", "-A": "account"}
_OWN_FLAGS = {"--job-name", "-J", "--output", "-o", "--error", "-e", "--chdir", "-D", "--export", "--export-file"}
_OWN_FLAGS |= {"--array", "-a", "--wait", "-W", "--wrap", "--test-only", "--clusters", "-M", "--requeue"}


def clock_seconds(text: str) -> float | None:
    """The seconds in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None for any other text."""
    if not (found := _CLOCK.fullmatch(text.strip())):
        return None
    days, parts = found[1], [int(part) for part in found.groups()[1:] if part]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def clock_text(seconds: float) -> str:
    """A time limit as Slurm takes it, rounded up to a minute."""
    hours, minutes = divmod(int(-(-seconds // 60)), 60)
    return f"{hours}:{minutes:02}:00"


def flag_of(option: str) -> str:
    """The flag of an option, such as `--qos` of `--qos=high`, or `-w` of `-wnode1`."""
    return option.partition("=")[0] if option.startswith("--") else option[:2]


def _time(value: object) -> str:
    seconds = clock_seconds(str(value))
    seconds = parse_duration(value) if seconds is None else seconds
    if not 0 < seconds < 365 * 86400:
        raise ValueError("every job has a time limit, of more than 0 and under a year; write it like 2h or 1:30:00")
    return clock_text(seconds)


def _one_line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError(f"{text!r} is empty or holds a line break or another control character; retype it")
    return text


def _options(value: object) -> object:
    """Read a command line, a list or a mapping. Each option becomes one word, so none is taken for the script."""
    if isinstance(value, dict):
        flags = {key if str(key).startswith("-") else f"--{key}".replace("_", "-"): v for key, v in value.items()}
        pairs = [(flag, given) for flag, given in flags.items() if given is not None and given is not False]
        value = [word for flag, given in pairs for word in ([flag] if given is True else [flag, given])]
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list | tuple):
        return value
    options: list[str] = []
    for word in map(_one_line, map(str, words)):
        if spaced := re.fullmatch(r"(--?[\w-]+) +(.+)", word):
            options.append(spaced[1])
            word = spaced[2]
        if not spaced and re.match(r"--?[A-Za-z]", word):
            options.append(word)
        elif options and options[-1] == flag_of(options[-1]):
            options[-1] += f"={word}" if options[-1].startswith("--") else word
        else:
            raise ValueError(f"{word!r} is not an option of sbatch; write each like --qos=high")
    for flag in map(flag_of, options):
        if flag in _SETTINGS:
            raise ValueError(f"give {flag} as slurm.{_SETTINGS[flag]}")
        if flag in _OWN_FLAGS:
            raise ValueError(f"txi could not follow or end a job that is given {flag}; drop it")
    return options


Name = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) is int else v), AfterValidator(_one_line)]


class SlurmConfig(Section):
    """What txi asks of Slurm, and how the job runs the server."""

    partition: Name | None = None
    """As for `sbatch`."""
    account: Name | None = None
    """As for `sbatch`."""
    time: Annotated[str, BeforeValidator(_time)] | None = None
    """The job's limit, as `2h` or `1:30:00`. By default 4 hours, or a tune's budget or an endpoint's `--ttl`."""
    options: Annotated[list[str], BeforeValidator(_options)] = []
    """Other options of `sbatch`. They replace txi's own: one node, one task, `--gres=gpu:N` and 4 cores per GPU."""
    container: Literal["apptainer", "pyxis", "none"] | None = None
    """`apptainer` (the default), `pyxis`, or `none` for a program on the node's `PATH`."""
