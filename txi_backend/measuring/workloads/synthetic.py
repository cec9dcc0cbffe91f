"""Synthetic prompts of exact lengths, made by joining words that are one token each in the model's tokenizer.

A seed fixes them. No two begin alike, apart from the shared prefix that the user asks for.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import accumulate, islice
from math import gcd
from typing import TYPE_CHECKING

from txi_backend.config.run import WorkloadConfig
from txi_backend.config.spreads import Spread, parse_lengths
from txi_backend.core.types import Notice, Target
from txi_backend.errors import InputError
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.survey import specials
from txi_backend.protocols.requests import Prompt

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_WORDS = 512
_POOL = 4096
_COMMON = """
about above across act add after again age air all also always among animal answer any area arm art ask away baby back
bad bag ball bank base bed before begin best better big bird black blue board boat body book both box boy bring build
business call can car care carry case cat cause center chance change check child city class clear close cold color come
common company cost country course cover cross cut dark data day deal deep design develop dog door down draw dream drive
drop dry during each early earth east easy eat edge end enough enter even event ever every example eye face fact fall
family far farm fast father feel few field figure fill film final find fine fire first fish five floor fly follow food
foot force form four free friend front full game garden girl give glass gold good great green ground group grow hair
half hand happy hard head hear heart heat heavy help here high history hold home hope horse hot hour house human ice
idea image inside iron island job join just keep key kind king know land language large last late law lead learn leave
left letter level life light line list little live local long look love low machine main make man many map mark market
matter mean meet middle mind minute miss money month moon more morning mother move much music name nation near need
never new news next night north note number ocean offer office often oil old once only open order other over page paper
park part party pass past pay people person picture piece place plan plant play point power press price problem public
pull question quick rain reach read ready real reason record red report rest result right river road rock room round
rule run safe same school science sea season second see send sense serve set ship short show side sign simple size sky
sleep slow small snow song sound south space speak speed spring stand star start state stay step still stone stop store
story street strong study summer sun system table take talk team tell test thing think time today top town trade train
travel tree true turn type under unit use value view voice wait walk wall warm watch water wave way week west white
whole wide wind window winter wood word work world write year young
"""


class TextWriter:
    """Writes a different text for each serial number.

    Texts differ in their first token until the vocabulary is used up, and from then on in the next few.
    Lengths leave special tokens out. Without a tokenizer, or with one that has no such words, a word counts as a token
    and `exact` is false.
    """

    def __init__(self, tokenizer: Tokenizer | None, seed: int, prefix_tokens: int = 0) -> None:
        rng = random.Random(f"writer {seed}")
        self._gap, self._words = _proven_words(tokenizer, rng) if tokenizer else (" ", [])
        self.exact = bool(self._words)
        self._unproven: Iterator[str] = iter(())
        self._openers: list[str] = []
        if tokenizer and self.exact:
            self._unproven = _single_tokens(tokenizer, random.Random(seed), self._gap, opening=not prefix_tokens)
        else:
            self._gap, self._words = " ", _COMMON.split()
            rng.shuffle(self._words)
            self._openers = self._words
        # A text's body is a slice of one long string, so its cost hardly grows with its length.
        pool = [self._gap + word for word in rng.choices(self._words, k=_POOL)]
        self._pool = "".join(pool) * 2
        self._starts = [0, *accumulate(map(len, pool * 2))]
        self._prefix_tokens = prefix_tokens
        self._prefix = ""
        if prefix_tokens:
            first = next(_single_tokens(tokenizer, rng, self._gap, opening=True)) if tokenizer and self.exact else "the"
            self._prefix = first + self._body(rng.randrange(_POOL), prefix_tokens - 1) + self._gap

    def prepare(self, count: int) -> None:
        """Find the first words of the texts numbered below `count`, so that writing them needs no tokenizer."""
        self._openers += islice(self._unproven, max(0, min(count, 2**31) - len(self._openers)))

    def keep_openers(self, count: int) -> None:
        """Find this many first words, and no more. No text then needs the tokenizer, whatever its number."""
        self.prepare(count)
        self._unproven = iter(())

    def text(self, serial: int, tokens: int) -> str:
        """A text of `tokens` tokens, which include the shared prefix."""
        if serial >= len(self._openers):
            self.prepare(serial + 1)
        laps, first = divmod(serial, len(self._openers))
        return self._prefix + self._openers[first] + self._rest(serial, laps, tokens - self._prefix_tokens - 1)

    def continuation(self, serial: int, tokens: int) -> str:
        """Words that add `tokens` tokens to the end of a text."""
        return self._rest(serial, serial, tokens)

    def repeats(self, serial: int, tokens: int) -> bool:
        """Whether texts this short have run out, so that this one may have been written before."""
        laps = serial // len(self._openers)
        return bool(laps and laps >= len(self._words) ** min(3, tokens - self._prefix_tokens - 1))

    def _rest(self, serial: int, number: int, tokens: int) -> str:
        """Three words that spell `number`, which makes the text unique, and then the body."""
        words, gap, base = self._words, self._gap, len(self._words)
        a, b, c = words[number % base], words[(number // base + 101) % base], words[(number // base**2 + 202) % base]
        if tokens < 3:
            return "".join(gap + word for word in (a, b)[: max(tokens, 0)])
        return f"{gap}{a}{gap}{b}{gap}{c}{self._body(serial * 2531 % _POOL, tokens - 3)}"

    def _body(self, start: int, tokens: int) -> str:
        pool, starts = self._pool, self._starts
        rest = pool[starts[start] : starts[start + tokens % _POOL]]
        return rest if tokens < _POOL else pool[starts[start] : starts[start + _POOL]] * (tokens // _POOL) + rest


def _proven_words(tokenizer: Tokenizer, rng: random.Random) -> tuple[str, list[str]]:
    """The separator between words, and a list, possibly empty, of words that stay one token each when joined."""
    for gap in (" ", ""):  # a tokenizer of single characters counts a space as a token
        words = list(islice(_single_tokens(tokenizer, rng, gap, opening=False), _WORDS))
        first = next(_single_tokens(tokenizer, rng, gap, opening=True), None)
        if first and len(words) > 1 and len(_ids(tokenizer, gap.join([first, *words]))) == 1 + len(words):
            return gap, words
    return " ", []


def _single_tokens(tokenizer: Tokenizer, rng: random.Random, gap: str, opening: bool) -> Iterator[str]:
    """Every word that is one token at the start of a text, or else after another word, in a seeded order."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    start, step = rng.randrange(size or 1), rng.randrange(1, size + 2)
    while gcd(step, size or 1) != 1:
        step += 1

    for index in range(size):
        token = (start + index * step) % size
        word = (tokenizer.id_to_token(token) or "").lstrip("Ġ▁")
        if word.isascii() and word.isalnum():
            alone = _ids(tokenizer, word)
            if alone == [token] if opening else _ids(tokenizer, word + gap + word) == [*alone, token]:
                yield word


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


_QUERY_TOKENS = 16


class Synthetic:
    """The synthetic workload. An input's length includes its special tokens and, for a reranker, the query."""

    survey = size = None

    def __init__(
        self, config: WorkloadConfig, target: Target, api: str, seed: int, tokenizer: Tokenizer | None
    ) -> None:
        self.api, self.seed, self.tokenizer, self.reused = api, seed, tokenizer, 0
        self.warnings: list[Notice] = []
        self._writer = writer = TextWriter(tokenizer, seed, config.shared_prefix_tokens)
        self._specials = added = specials(tokenizer, target, api == "chat")
        if tokenizer and not writer.exact:
            message = "This tokenizer has no words of one token, so lengths are in words, and the server counts more."
            self.warnings.append(Notice("inexact_lengths", message))
        self._rng = random.Random(f"lengths {seed}")
        self._serial = 0
        self._batch = limits.fitted_batch_size(config, target)
        self._inputs, self._outputs = fitted_lengths(config, target, api, writer.exact)

        own = config.shared_prefix_tokens + 1
        least = added + own * (2 if target.job == "rerank" else 1)
        if self._inputs.low < least:
            parts = [f"{added} special tokens"] * bool(added) + [f"a shared prefix of {own - 1}"] * (own > 1)
            parts += ["a query"] * (target.job == "rerank")
            raise InputError(
                f"an input of {self._inputs.low} tokens leaves no room for text beside {' and '.join(parts)}; "
                f"make --input-tokens at least {least}"
            )
        self._query = 0
        if target.job == "rerank":
            self._query = min(own - 1 + _QUERY_TOKENS, (self._inputs.low - added) // 2)

        if problem := limits.excess(target, self._inputs.high, self._outputs.high if self._outputs else 0):
            remedy = "lower --input-tokens" + (" or --output-tokens" if self._outputs else "")
            self.warnings.append(limits.refuse_or_warn(target, problem, remedy))
        self.warnings += limits.payload_warnings(target, self._batch * len(writer.continuation(0, self._inputs.high)))

    def take(self, count: int) -> Iterator[Prompt]:
        self._writer.prepare(self._serial + count * (self._batch + bool(self._query)))
        return (self._next() for _ in range(count))

    def skip(self, count: int) -> None:
        self._serial += count * (self._batch + bool(self._query))
        for _ in range(count):
            for _ in range(self._batch):
                self._inputs.draw(self._rng)
            if self._outputs:
                self._outputs.draw(self._rng)

    def trace(self, lap: int = 0) -> Iterator[Prompt]:
        raise InputError("replay needs a trace; give one with --dataset")

    def _next(self) -> Prompt:
        lengths = [self._inputs.draw(self._rng) for _ in range(self._batch)]
        own = [self._query] * bool(self._query) + [length - self._specials - self._query for length in lengths]
        first, self._serial = self._serial, self._serial + len(own)
        texts = tuple([self._writer.text(serial, tokens) for serial, tokens in enumerate(own, first)])
        self.reused += self._writer.repeats(first, own[0])
        output_tokens = self._outputs.draw(self._rng) if self._outputs else None
        return Prompt(texts, input_tokens=sum(lengths), output_tokens=output_tokens)


def fitted_lengths(
    config: WorkloadConfig, target: Target, api: str, exact: bool
) -> tuple[Spread[int], Spread[int] | None]:
    """The input and output lengths: those that the user gave, or else the defaults, reduced to fit the server."""
    inputs = parse_lengths(config.input_tokens) if config.input_tokens else None
    outputs = parse_lengths(config.output_tokens) if config.output_tokens else None
    total = target.max_total_tokens
    # What the server may count beyond our own count: a template, or special tokens that we cannot see.
    unseen = limits.TEMPLATE_TOKENS if api == "chat" else 0 if exact else 4
    if target.job == "generate" and not outputs:
        length = limits.OUTPUT_TOKENS
        if total:
            length = max(1, min(length, total - inputs.high - unseen if inputs else total // 3))
        outputs = Spread(length, length)
    if not inputs:
        length = limits.INPUT_TOKENS + config.shared_prefix_tokens
        for room in (target.max_input_tokens, total and total - (outputs.high if outputs else 0)):
            if room is not None:
                length = min(length, max(room - unseen, room // 4, min(room, 8) if room > 0 else 8))
        inputs = Spread(length, length)
    return inputs, outputs
