"""Expands a config into its variants, one per combination of its `matrix`, and finds what they ask of a server."""

import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from txi_backend.config.given import check_for_task, for_task, given_run, read_tolerance, unused_settings
from txi_backend.config.reading import Tree, overlaid
from txi_backend.config.run import RunConfig, WorkloadConfig
from txi_backend.config.server import AttachConfig, ServerConfig, masked_url
from txi_backend.config.slo import VALID_SHARE
from txi_backend.core.display import flatten, setting
from txi_backend.core.secrets import mask_tree
from txi_backend.core.types import TASK_KINDS, Demand, Notice, TaskKind
from txi_backend.errors import InputError, TxiError
from txi_backend.measuring.load.planned import check_memory
from txi_backend.measuring.load.stages import stage_loads
from txi_backend.measuring.store.naming import NAME, full_name
from txi_backend.measuring.store.results import grouped
from txi_backend.measuring.store.verification import RANDOM_WEIGHTS
from txi_backend.measuring.workloads.facts import dataset_facts
from txi_backend.measuring.workloads.limits import batch_size
from txi_backend.measuring.workloads.workload import (
    check_workload,
    constrains_output,
    expects_structure,
    longest_request,
    offers_tools,
)
from txi_backend.protocols.fields import constrains, needs_chat
from txi_backend.serving.facts import ModelInfo

MOST_VARIANTS = 1000
_SWITCH = re.compile(r"speculat|draft|eagle|medusa|lookahead|\bspec[-_]|ngram|['\"]-md['\"]", re.IGNORECASE)
"""The engines' own names for speculative decoding, in `engine_args` or `environment`."""


@dataclass(frozen=True)
class Variant:
    """One run of a matrix."""

    settings: dict[str, Any]
    """What tells it from the others, by dotted name and without secrets. Empty when there is no matrix."""
    run: RunConfig
    notices: tuple[Notice, ...] = ()
    """Warnings about the config itself, which its plan and its report keep."""
    unused: tuple[str, ...] = ()
    """The messages about unused settings for which a new benchmark is refused."""
    number: int = 0
    """Its place in the matrix."""
    model: ModelInfo | None = None
    demand: Demand | None = None
    """What its launch must make room for. Variants with the same server config and demand share one launch."""
    used_in_matrix: frozenset[str] = frozenset()
    """The task-specific settings that some variant uses. If this variant's model cannot, it runs without them."""
    refusal: TxiError | None = None
    """Why planning found that it cannot run."""
    is_deployed: bool = False
    """Whether its server is launched as `txi up` would, with its config alone and no room made for the load."""

    def run_for(self, kind: TaskKind) -> RunConfig:
        """Its run as it applies to this kind of model."""
        return for_task(self.run, kind, self.used_in_matrix)

    @property
    def label(self) -> str:
        if NAME in self.settings:
            return full_name(self.settings)
        return " ".join(f"{name}={setting(value)}" for name, value in self.settings.items())


def matrix_axes(matrix: object) -> dict[str, list[Any]]:
    """Each setting of a matrix with its values. Names may be dotted or nested."""
    if not isinstance(matrix, dict):
        raise InputError("matrix maps settings to lists of values, like `server.quantize: [null, fp8]`")
    for name, values in flatten(matrix):
        if not isinstance(values, list) or not values:
            raise InputError(f"matrix.{name} must be a list of values, such as [a, b]")
    return dict(flatten(matrix))


def expand(tree: Tree, notices: tuple[Notice, ...] = ()) -> list[Variant]:
    """The distinct runs of a config, with those that share a server next to each other. Takes a `LoadedConfig`."""
    base = {name: value for name, value in tree.items() if name != "matrix"}
    axes = matrix_axes(tree.get("matrix") or {})
    if (count := math.prod(map(len, axes.values()))) > MOST_VARIANTS:
        raise InputError(f"the matrix has {count:,} variants, and the limit is {MOST_VARIANTS:,}; split it")
    if not all(isinstance(case, dict) for case in axes.get("cases", ())):
        raise InputError("matrix.cases lists settings that vary together, like `[{load.rate: 1, load.requests: 9}]`")
    # A case that leaves out what another case sets runs with the base's value, and is named by it.
    flat = dict(flatten(base))
    unset = {str(name): flat.get(str(name)) for case in axes.get("cases", ()) for name in case}
    unset.pop(NAME, None)
    _check_names(axes.get("cases", ()))
    variants: list[Variant] = []
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        settings = {str(name): value for name, value in settings.pop("cases", {}).items()} | settings
        named = {NAME: str(settings.pop(NAME))} if NAME in settings and NAME not in axes else {}
        shown = _shown(named | unset | settings)
        try:
            run = given_run(_lifted(overlaid(base, settings)))
        except InputError as error:
            raise InputError(f"in the matrix, at {shown}: {error}") if settings else error from None
        if all(run != earlier.run or shown.get(NAME) != earlier.settings.get(NAME) for earlier in variants):
            variants.append(Variant(shown, run, notices + speculation_warnings(run)))
    variants = _with_unused_settings(variants)
    ordered = [variant for group in by_server(variants) for variant in group]
    return [replace(variant, number=number) for number, variant in enumerate(ordered)]


def _check_names(cases: Sequence[dict[str, Any]]) -> None:
    names = [case[NAME] for case in cases if NAME in case]
    for name in names:
        if not isinstance(name, str | int | float) or isinstance(name, bool) or not str(name).strip():
            raise InputError(f"a case in the matrix has the name {setting(name)!r}; give it a word, like `name: small`")
        if list(map(str, names)).count(str(name)) > 1:
            raise InputError(f"two cases in the matrix have the name {name!r}; give each its own")


def _with_unused_settings(variants: list[Variant]) -> list[Variant]:
    """The variants with a warning about each setting that has no effect. One that some variant uses is fine."""
    unused = [list(unused_settings(variant.run)) for variant in variants]
    used: set[str] = set()
    for variant, idle in zip(variants, unused, strict=True):
        changed = variant.run.load.model_dump(exclude_defaults=True)
        used |= {f"load.{name}" for name in changed} - {each.key for each in idle}
    noted = []
    for variant, idle in zip(variants, unused, strict=True):
        notices = tuple(each.notice for each in idle if each.key not in used)
        errors = tuple(each.message for each in idle if each.misleading and each.key not in used)
        noted.append(replace(variant, notices=variant.notices + notices, unused=errors))
    return noted


def check_variants(variants: list[Variant], *, resume: bool = False) -> None:
    """Refuse what is wrong whatever the server. A run that was begun with an unused setting may still be resumed."""
    if not resume and (unused := dict.fromkeys(message for variant in variants for message in variant.unused)):
        raise InputError(" ".join(unused))
    for variant in variants:
        check_workload(variant.run.workload)
        check_memory(variant.run)
    limited = [v.run.workload for v in variants if any(each.metric == VALID_SHARE for each in v.run.objectives)]
    if not all(map(expects_structure, limited)):
        raise InputError(
            "the SLO on valid_share needs requests with tools or a JSON schema; give a --dataset whose rows have "
            "`tools` or `response_format`, or drop that limit"
        )
    run = variants[0].run
    if len(variants) == 1 and isinstance(run.server, AttachConfig) and run.server.task:
        check_for_task(variants[0].run_for(TASK_KINDS[run.server.task]), TASK_KINDS[run.server.task])


def tolerance_for(variants: list[Variant], verify: bool, tolerance: float | str | None) -> float | None:
    """The tolerance as a share, or None without `verify`. Refuses variants whose answers cannot be compared."""
    if not verify:
        if tolerance is not None:
            raise InputError("--tolerance has no effect without --verify; add that, or drop --tolerance")
        return None
    if len(variants) < 2:
        raise InputError("--verify compares variants with the first; add --vary or a matrix, or use `txi verify`")
    if any(getattr(variant.run.server, "no_weights", False) for variant in variants):
        raise InputError(f"{RANDOM_WEIGHTS} Drop --verify or --no-weights.")
    return read_tolerance(tolerance)


def _shown(settings: dict[str, Any]) -> dict[str, Any]:
    url = settings.get("server.url")
    return dict(mask_tree(settings | {"server.url": masked_url(url)} if isinstance(url, str) else settings))


def _lifted(tree: Tree) -> Tree:
    """The tree with `load.slo` moved to the top. It is a natural spelling, since `--slo` is a flag of the load."""
    if isinstance(load := tree.get("load"), dict) and "slo" in load:
        tree = {"slo": load["slo"], **tree, "load": {name: load[name] for name in load if name != "slo"}}
    if "server" not in tree and tree.keys() <= RunConfig.model_fields.keys():
        raise InputError("name a model, or give -c FILE, --url URL or --name NAME")
    return tree


def by_server(variants: list[Variant]) -> list[list[Variant]]:
    """The variants in groups that one running server can serve. Some workload settings are part of a launch."""
    needs = [(variant.run.server, _launch_needs(variant.run.workload)) for variant in variants]
    return list(grouped(zip(map(needs.index, needs), variants, strict=True)).values())  # A config cannot be hashed.


def demand_of(runs: Sequence[RunConfig], job: TaskKind) -> Demand:
    """The most that any of these runs will ask of a server for this kind of task."""
    caps = [None if run.load.search else load.most_open for run in runs for load in stage_loads(run.load)]
    lengths = [longest_request(run.workload, job) for run in runs]
    ignore_eos, shared_prefixes = zip(*(_launch_needs(run.workload) for run in runs), strict=True)
    datasets = {run.workload.dataset: run.workload for run in runs}.values()
    return Demand(
        concurrency=None if None in caps else max(filter(None, caps)),
        batch_size=max(batch_size(run.workload, job) for run in runs),
        total_tokens=None if None in lengths else max(filter(None, lengths)),
        ignore_eos=all(ignore_eos) and not any(map(constrains_output, datasets)),
        shared_prefixes=any(shared_prefixes)
        or any(dataset_facts(each.dataset, each.column).shares_blocks for each in datasets),
        beam_width=max((run.workload.beam_width for run in runs if run.workload.beam_width), default=None),
        tools=any(map(offers_tools, datasets)) or any(needs_chat(run.workload.extra_body) for run in runs),
    )


def _launch_needs(workload: WorkloadConfig) -> tuple[bool, bool]:
    """Whether it ignores EOS, and whether it shares prefixes. Both change the launch."""
    return workload.ignore_eos and not constrains(workload.extra_body), bool(
        workload.shared_prefix_tokens or workload.turns
    )


def speculation_warnings(run: RunConfig) -> tuple[Notice, ...]:
    """For a launch that speculates; and for a preset on a running server, since that does not say whether it does."""
    server = run.server
    if isinstance(server, ServerConfig):
        given = f"{server.engine_args} {[entry.partition('=')[0] for entry in server.environment]}"
        applies, opening = bool(server.speculates or _SWITCH.search(given)), "Random prompts"
    else:
        applies, opening = run.preset not in (None, "embed"), "If the server speculates: a preset's random prompts"
    message = (
        f"{opening} misjudge speculative decoding. How many guessed tokens a model accepts depends on the text, and "
        "its replies to random words are unlike real ones. Measure speculation with a --dataset of real prompts."
    )
    return (Notice("speculation_on_random_prompts", message),) if applies and _is_random(run) else ()


def _is_random(run: RunConfig) -> bool:
    """Whether txi writes the prompts: without a dataset, or for a trace that gives only their lengths."""
    if not run.workload.dataset:
        return True
    with suppress(InputError):  # The dataset's own check reports that.
        return dataset_facts(run.workload.dataset, run.workload.column).only_lengths
    return False
