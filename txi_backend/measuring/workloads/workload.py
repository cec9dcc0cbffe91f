"""Opens the workload that a config describes, for one server."""

import random
from typing import TYPE_CHECKING

from txi_backend.config.run import WorkloadConfig
from txi_backend.config.spreads import parse_lengths
from txi_backend.core.types import Reporter, Target, TaskKind
from txi_backend.errors import InputError
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.conversations import Conversations, longest_conversation
from txi_backend.measuring.workloads.dataset import Dataset
from txi_backend.measuring.workloads.facts import dataset_facts
from txi_backend.measuring.workloads.listed import Listed
from txi_backend.measuring.workloads.survey import Survey, no_rows, survey
from txi_backend.measuring.workloads.synthetic import Synthetic
from txi_backend.measuring.workloads.tokenizer import find_tokenizer
from txi_backend.protocols.expectations import expectation_of
from txi_backend.protocols.fields import needs_chat
from txi_backend.protocols.requests import choose_api

if TYPE_CHECKING:
    from tokenizers import Tokenizer


Prompts = Synthetic | Dataset | Listed
"""A sequence of prompts. A whole run draws from one, so that no stage repeats the warm-up or another stage.

The same `seed` gives the same prompts. `take` returns the next ones: the call does all their tokenizing, and each is
drawn only when it is iterated. `reused` counts those that were repeats. `skip` moves past the prompts that another
worker, or an earlier attempt at the run, sends.
"""
Workload = Prompts | Conversations


def open_workload(
    config: WorkloadConfig, target: Target, tokenizer: str | None, reporter: Reporter, *, replayed: bool = False
) -> Workload:
    """The workload of a run. Raises `InputError` for what this server cannot take.

    `tokenizer` is the path or Hub id of the launched model's tokenizer. `replayed` says that the load is a replay.
    """
    _check_settings(config)
    seed = random.SystemRandom().randrange(2**31) if config.seed is None else config.seed
    found, warnings = find_tokenizer(config.tokenizer, tokenizer, target.model)
    workload = build_workload(config, target, found, seed, reporter, replayed=replayed)
    workload.warnings[:0] = warnings
    return workload


def build_workload(
    config: WorkloadConfig,
    target: Target,
    tokenizer: "Tokenizer | None",
    seed: int,
    reporter: Reporter,
    surveyed: Survey | None = None,
    replayed: bool = False,
) -> Workload:
    """The workload for a given tokenizer and seed. Every worker calls this, and so holds the same prompts."""
    chat = target.job == "generate" and bool(config.turns or needs_chat(config.extra_body))
    if chat and not surveyed and (facts := dataset_facts(config.dataset, config.column)).imported:
        # Its lengths include the chat template of production, which the chat route would add a second time.
        chat = facts.prefers_chat or needs_chat(config.extra_body)
    api = surveyed.api if surveyed else choose_api(target, config.api, chat=chat)
    batch = limits.fitted_batch_size(config, target)
    if config.turns:
        return Conversations(config, target, api, seed, tokenizer, reporter, surveyed, replayed)
    if not (path := config.dataset):
        return Synthetic(config, target, api, seed, tokenizer)
    surveyed = surveyed or survey(path, config, target, api, tokenizer, seed, reporter)
    dataset = Dataset(path, surveyed, target, batch, seed, tokenizer)
    reporter.say(dataset.describe())
    return dataset


def check_workload(config: WorkloadConfig) -> None:
    """Refuse a workload that no server could run. This reads a dataset's first rows, but counts no tokens."""
    _check_settings(config)
    facts = dataset_facts(config.dataset, config.column)
    if config.dataset and not (facts.usable_rows or facts.has_more_rows):
        raise no_rows(config.dataset, facts.skipped)


def constrains_output(config: WorkloadConfig) -> bool:
    """Whether a dataset's first rows carry tools, a response format or a grammar."""
    return dataset_facts(config.dataset, config.column).constrains_output


def offers_tools(config: WorkloadConfig) -> bool:
    """Whether `extra_body` or a dataset's first rows hold tools."""
    return needs_chat(config.extra_body) or dataset_facts(config.dataset, config.column).offers_tools


def expects_structure(config: WorkloadConfig) -> bool:
    """Whether `extra_body` or a dataset's rows may hold tools or a JSON schema, against which replies are checked."""
    facts = dataset_facts(config.dataset, config.column)
    return bool(expectation_of(config.extra_body, False)) or facts.expects_structure or facts.has_more_rows


def longest_request(config: WorkloadConfig, job: TaskKind) -> int | None:
    """The most tokens that one sequence will hold. None for a dataset of prompts, whose text needs a tokenizer."""
    if config.turns:
        return longest_conversation(config)
    if config.dataset:
        return None
    tokens = parse_lengths(config.input_tokens or limits.INPUT_TOKENS + config.shared_prefix_tokens).high
    if job == "generate":
        tokens += parse_lengths(config.output_tokens or limits.OUTPUT_TOKENS).high
        tokens += limits.TEMPLATE_TOKENS if config.api == "chat" or needs_chat(config.extra_body) else 0
    return tokens


def _check_settings(config: WorkloadConfig) -> None:
    if config.dataset and config.shared_prefix_tokens:
        raise InputError("shared_prefix_tokens shapes synthetic prompts; drop it, or drop the dataset")
