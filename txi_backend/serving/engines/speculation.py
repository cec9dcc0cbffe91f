"""Speculative decoding: the settings as every engine reads them, and the methods that a tune may try."""

from typing import Literal, NamedTuple

from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft
from txi_backend.serving.engines.knobs import Knob, Situation, choice
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.models.layers import language_config, mtp_layers

USUAL_TOKENS = 3
"""For an engine that has no default of its own. Few guesses beyond the third are accepted."""
_VOCABULARY_PADDING = 128
"""The sizes of one family pad the same vocabulary to different lengths."""


class Speculation(NamedTuple):
    method: Literal["ngram", "mtp", "draft"]
    tokens: int | None
    """How many to guess in a step, if the user said so."""
    setting: str
    """The setting that asked for it."""


def take_speculation(draft: Draft, *, padding: int = _VOCABULARY_PADDING) -> Speculation | None:
    """Take `speculation` and `speculate`. A number alone means n-grams, and 0 turns any method off."""
    model = draft.model
    if model.job != "generate":
        return None
    named, tokens = draft.take("speculation"), draft.take("speculate")
    if tokens == 0 or not (named or tokens):
        return None
    if model.draft_model:
        _check_vocabulary(model, model.draft_model, padding)
        return Speculation("draft", tokens, "speculation")
    if named != "mtp":
        return Speculation("ngram", tokens, "speculation" if named else "speculate")
    if not mtp_layers(language_config(model.configs)):
        raise InputError(
            f"{model.name} has no head for multi-token prediction. Set speculation to ngram, or to a draft model."
        )
    return Speculation("mtp", tokens, "speculation")


def _check_vocabulary(model: ModelInfo, draft_model: ModelInfo, padding: int) -> None:
    own, other = (language_config(each.configs).get("vocab_size") for each in (model, draft_model))
    if isinstance(own, int) and isinstance(other, int) and own and other and abs(own - other) > padding:
        raise InputError(
            f"The draft model {draft_model.name} has a vocabulary of {other:,} tokens, and {model.name} one of "
            f"{own:,}. Set speculation to a model with the same vocabulary, or to ngram."
        )


def speculation_knob(situation: Situation, *, runs_mtp: bool = True) -> Knob:
    """The methods that need no other model. If the user named a method, other numbers of tokens, and none."""
    if situation.config.speculation:
        bundles = [{"speculate": tokens} for tokens in (0, 1, 5)]
        return choice("speculation", "speculation", *bundles, needs="real_text")
    has_head = runs_mtp and mtp_layers(language_config(situation.model.configs))
    methods = [{"speculation": method} for method in ("mtp", "ngram") if has_head or method == "ngram"]
    unless_given = [] if situation.config.speculate is not None else methods
    return choice("speculation", "speculation", *unless_given, needs="real_text")
