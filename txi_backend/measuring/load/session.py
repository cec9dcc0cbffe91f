"""One conversation while it is held: its history, its next request, and what a perfect cache would hold of it."""

import re
from hashlib import blake2b
from math import ceil

from txi_backend.measuring.store.records import CONTEXT_FULL, Record
from txi_backend.measuring.workloads import limits
from txi_backend.measuring.workloads.conversations import Conversations
from txi_backend.measuring.workloads.history import as_reply, extended, with_reasoning
from txi_backend.measuring.workloads.messages import has_media, message_text
from txi_backend.measuring.workloads.scripts import MESSAGE_TOKENS, Message, Script
from txi_backend.protocols.failures import ReplyError
from txi_backend.protocols.replies import Reply
from txi_backend.protocols.requests import Prompt

_TOO_LONG = re.compile(
    r"context.(length|size|window)|maximum context|max(imum)?.(model|seq\w*|total|input|num).(len|tokens)"
    r"|(prompt|input).{0,40}too long|too many tokens|`inputs`.{0,40}must (be <=|have less)",
    re.IGNORECASE,
).search


class Session:
    """`number` makes it unique, and `index` says which script it follows. `place` is its next turn, from 0."""

    def __init__(self, source: Conversations, number: int, index: int, script: Script) -> None:
        self._source, self.number, self._index, self.script = source, number, index, script
        self.id = blake2b(b"%d %d" % (source.seed, number), digest_size=16).hexdigest()
        """What a router knows the conversation by. It holds nothing of a file's own ids or text."""
        self.place, self.cold = 0, False
        self.ending: str | None = None
        self._history = source.opening(script, 0, number, index)
        self._counted = script.system_tokens + script.tools_tokens + script.turns[0].tokens
        """The length of the next request, as far as it is known before the server has counted it."""
        self._known = source.exact and not (script.tools_tokens or has_media(self._history))
        """Whether `_counted` is exact, less the chat template."""
        self._lengths = [script.turns[0].tokens]
        """The tokens that the script gives each message of the history, after the system prompt."""
        self._cached: int | None = None
        """How much of the next request the server has seen in this conversation."""

    def skip_to(self, place: int) -> None:
        """Start in the middle, with recorded replies as history. The next request only brings that into the cache."""
        while self.place < place:
            self._advance(*self._recorded())
        self.cold = place > 0

    def prompt(self) -> Prompt:
        turn, tokens = self.script.turns[self.place], self._counted if self._known else None
        if self._source.api != "chat":
            text = ("" if self._source.verbatim else "\n\n").join(map(message_text, self._history))
            return Prompt((text,), None, None, turn.output_tokens, None, turn.fields)
        prose = turn.answer is not None and "tool_calls" not in turn.answer
        return Prompt((), self._history, tokens, turn.output_tokens, None, turn.fields, prose)

    @property
    def needs_reply(self) -> bool:
        return self._source.live and self.place + 1 < len(self.script.turns)

    def answered(self, record: Record, outcome: Reply | ReplyError) -> None:
        """Complete a turn's record. Then go on to the next turn, or set `ending`."""
        record.session, record.turn = self.number, self.place + 1
        record.measured &= not self.cold
        self.cold = False
        if isinstance(outcome, Reply):
            self._take(record, outcome)
        elif self.place and outcome.cause in ("invalid_request", "server_error") and _TOO_LONG(str(outcome)):
            record.error, self.ending = CONTEXT_FULL, "outgrew"
        elif outcome.cause != "cancelled":
            self.ending = "failed"
        record.ending = self.ending

    def _take(self, record: Record, reply: Reply) -> None:
        turns = self.script.turns
        given = record.input_tokens = record.input_tokens or self._counted
        if self._cached is None:  # A share, since only the server knows the length of its template.
            shared = self.script.shared_tokens + turns[self.place].shared_tokens
            record.ideal_cached_tokens = min(given * shared // max(self._counted, 1), given - 1)
        else:
            record.ideal_cached_tokens = max(min(self._cached, given - turns[self.place].tokens), 0)
        if self.place + 1 == len(turns):
            self.ending = "finished"
            return
        source, turn, self._cached = self._source, turns[self.place + 1], given
        if source.live and reply.reasoning:
            source.last_reasoning = reply.reasoning
        message, tokens = self._recorded()
        if source.live and (own := _live(reply, len(self._history), turn.messages)):
            message, tokens, self._known = own, record.output_tokens or 0, False
            if reply.answer.strip() and "reasoning" not in own:  # Its reasoning is left out of the history.
                share = len(reply.answer) / (len(reply.answer) + len(reply.reasoning))
                tokens = max(tokens - reply.reasoning_tokens, 0) if reply.reasoning_tokens else int(tokens * share)
            if (source.api == "chat" or source.verbatim) and (not reply.reasoning or "reasoning" in own):
                self._cached += tokens
        counted = self._counted
        self._advance(message, tokens)
        expected = self._counted if turn.restarts else given + self._counted - counted
        if limits.excess(self._source.target, expected + 2 * MESSAGE_TOKENS, turn.output_tokens):
            self.ending = "outgrew"

    def _recorded(self) -> tuple[Message | None, int]:
        turn = self.script.turns[self.place]
        if not turn.answer:
            return None, turn.output_tokens
        return with_reasoning(turn.answer, self._source.last_reasoning), turn.answer_tokens

    def _advance(self, answer: Message | None, tokens: int) -> None:
        """Add a reply of so many tokens and the next turn's messages. The list is new, since a request may hold it."""
        source, script = self._source, self.script
        self.place += 1
        turn = script.turns[self.place]
        if turn.restarts:
            *system, new = source.opening(script, self.place, self.number, self._index)
            kept, self._lengths = _beginning(self._history[-len(self._lengths) :], self._lengths, turn.kept_tokens)
            self._lengths.append(turn.tokens - turn.kept_tokens)
            self._history = [*system, *kept, new]
            if kept and kept[-1]["role"] == "user":
                self._history[-2:] = [{"role": "user", "content": kept[-1]["content"] + new["content"]}]
                self._lengths[-2:] = [sum(self._lengths[-2:])]
            self._counted, self._cached, self._known = script.system_tokens + turn.tokens, None, False
            return
        answer = answer or source.words("assistant", self.number, -self.place, tokens)
        messages = turn.messages or [source.words("user", self.number, self.place, turn.tokens)]
        self._history = extended(self._history, [answer, *messages])
        self._counted += tokens + turn.tokens
        self._lengths += script.turns[self.place - 1].output_tokens, turn.tokens
        self._known = self._known and not ("tool_calls" in answer or (turn.messages and has_media(messages)))


def _beginning(history: list[Message], lengths: list[int], tokens: int) -> tuple[list[Message], list[int]]:
    """The first tokens of a history of plain text, and their lengths. The last message is cut between two words."""
    kept: list[Message] = []
    taken: list[int] = []
    for message, length in zip(history, lengths, strict=False):
        if (left := min(tokens - sum(taken), length)) <= 0:
            break
        if left < length:
            text = message_text(message)
            words = re.findall(r"\s*\S+", text) if " " in text.strip() else list(text)
            message = {"role": message["role"], "content": "".join(words[: ceil(len(words) * left / length)])}
        kept.append(message)
        taken.append(left)
    return kept, taken


def _live(reply: Reply, place: int, following: list[Message] | None) -> Message | None:
    """The server's reply as history. None if it is empty, or if results follow and it did not make as many calls."""
    message: Message = {"role": "assistant", "content": reply.answer}
    if reply.tool_calls or reply.reasoning:
        message |= {"tool_calls": reply.tool_calls, "reasoning": reply.reasoning}
    own = as_reply(message, place)
    results = sum(later["role"] == "tool" for later in following) if following else 0
    return own if own and results in (0, len(own.get("tool_calls", ()))) else None
