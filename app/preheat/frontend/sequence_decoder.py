"""Turns one sequence's logits into its reply: it samples each token, detokenizes it, and decides when to stop."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from preheat.devices.batch import ChunkResult, SamplingStep, ScoredToken, TokenSet, score_token
from preheat.errors import RequestError, Unavailable
from preheat.frontend.engine_request import EngineRequest, PrefillDone, SequenceFinished, TextChunk
from preheat.frontend.prompt_scores import spell_logprobs
from preheat.frontend.reply_reading import spelled_end
from preheat.frontend.sampling import Sampler
from preheat.frontend.text_model import TextModel
from preheat.text.detokenizer import Detokenizer
from preheat.text.grammar import Constraint, needs_constraint

logger = logging.getLogger(__name__)


Emit = Callable[[Any], None]
"""This callback passes an `EngineOutput` to the request. The embedded engine also sends a `RequestError` this way."""


async def constraint_for(engine_request: EngineRequest, text_model: TextModel) -> Constraint | None:
    """Compiles the grammar that a reply must follow, or returns None if it needs none.

    For a grammar or for logprobs, it also builds the model's byte vocabulary, which would stall the device's thread.
    """
    request = engine_request.request
    conversation = engine_request.conversation
    offered_tools = len(conversation.tools) if conversation else 0
    needs_grammar = needs_constraint(request.constraint, offered_tools)
    if not needs_grammar and request.logprobs is None:
        return None
    vocabulary = await asyncio.to_thread(lambda: text_model.byte_vocabulary)
    if not needs_grammar:
        return None
    tool_format = engine_request.tool_format
    is_reasoning_disabled = conversation is not None and conversation.variables.get("enable_thinking") is False
    if is_reasoning_disabled and not engine_request.starts_in_reasoning:
        tool_format = replace(tool_format, framing=replace(tool_format.framing, reasoning=None))
    prompt = spelled_end(text_model, engine_request.rendered)
    return await asyncio.to_thread(Constraint.compile, vocabulary, request.constraint, tool_format, prompt)


def _end_tokens(engine_request: EngineRequest, text_model: TextModel) -> frozenset[int]:
    """Returns the model's end tokens, with the one that ends a turn of calls, such as gpt-oss's `<|call|>`."""
    if engine_request.infill_end_tokens:
        return text_model.end_tokens | engine_request.infill_end_tokens
    ending = text_model.token_of(engine_request.tool_format.calls.ending)
    if ending is None or ending not in text_model.tokenizer.added or not engine_request.request.constraint.tools:
        return text_model.end_tokens
    return text_model.end_tokens | {ending}


class SequenceDecoder:
    """Makes one choice's reply, token by token. The engine calls `advance` after each step, until `ending` is set."""

    def __init__(
        self,
        engine_request: EngineRequest,
        choice: int,
        text_model: TextModel,
        context: int,
        constraint: Constraint | None,
        emit: Emit,
    ) -> None:
        self.emit = emit
        self.ending: SequenceFinished | None = None
        """This is set with the last token. The engine sends it once the sequence's pages are back in the cache."""
        request = engine_request.request
        self._sampler = Sampler(
            engine_request.sampling(choice), text_model.defaults, engine_request.tokens, text_model.vocabulary
        )
        self._constraint = constraint
        self._text_model = text_model
        # The reply to a raw prompt continues the prompt's text, whereas a chat reply starts a text of its own.
        preceding_tokens = () if engine_request.conversation else engine_request.tokens
        self._detokenizer = Detokenizer(text_model.tokenizer, request.stop, engine_request.markers, preceding_tokens)
        self._end_tokens = _end_tokens(engine_request, text_model)
        self._top_logprobs = request.logprobs
        # Evaluation harnesses ask for one token, and take all entries but the last for the prompt's.
        self._reports_end_token = request.scores_prompt
        self._max_tokens = engine_request.max_tokens(context)
        self._min_tokens = request.min_tokens
        self._ignores_end_tokens = request.ignore_eos
        self._length = 0
        self._mask_failure: BaseException | None = None

    @property
    def sampling_step(self) -> SamplingStep | None:
        """Says how a device can sample the next token. It is None if only the host can."""
        return self._completed(self._sampler.sampling_step, self._length)

    @property
    def following_sampling_step(self) -> SamplingStep | None:
        """Says how a device can sample the token after the next, before the next is known.

        It is None if that depends on the next token, or if the next is the last, or the first, which must not wait.
        """
        if self._constraint or not 0 < self._length < self._max_tokens - 1:
            return None
        return self._completed(self._sampler.following_sampling_step, self._length + 1)

    def _completed(self, step: SamplingStep | None, length: int) -> SamplingStep | None:
        """Adds the mask and the logprobs to the sampler's step for the token that follows so many."""
        if step and (self._constraint or length < self._min_tokens):
            step = step._replace(allowed=self._allowed_tokens_for_device)
        if step and self._top_logprobs is not None:
            step = step._replace(top_logprobs=self._top_logprobs)
        return step

    def advance(self, result: ChunkResult, prefilled: PrefillDone) -> int:
        """Takes the next token, or its logits to sample it from. Emits the text that it completes, and returns it.

        `prefilled` is emitted ahead of the first token. Any failure is raised as a `RequestError`, so that it ends
        only this reply and not the engine's whole batch.
        """
        try:
            return self._advance(result, prefilled)
        except RequestError:
            raise
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            logger.exception("A reply could not be sampled or decoded")
            raise Unavailable("This reply could not be sampled or decoded. The server's log has the cause.") from error

    def _advance(self, result: ChunkResult, prefilled: PrefillDone) -> int:
        token, scored = self._take_token(result)
        if self._length == 0:
            self.emit(prefilled)
        self._length += 1

        is_end_token = token in self._end_tokens and not self._ignores_end_tokens
        text = "" if is_end_token else self._detokenizer.push(token)
        if is_end_token or self._detokenizer.stopped or self._length == self._max_tokens:
            text += self._detokenizer.flush()
            has_stopped = is_end_token or self._detokenizer.stopped  # the flushed text may complete a stop string
            end_marker = self._text_model.decode([token]) if is_end_token else ""
            self.ending = SequenceFinished(
                "stop" if has_stopped else "length", self._length, self._detokenizer.stop_string, end_marker
            )

        logprobs = []
        if scored and (self._reports_end_token or not is_end_token):
            logprobs.append(spell_logprobs(scored, self._text_model.byte_vocabulary.tokens))
        if text or logprobs:
            self.emit(TextChunk(text, self._length, logprobs))
        return token

    def _take_token(self, result: ChunkResult) -> tuple[int, ScoredToken | None]:
        """Samples the token unless the device has done so, and moves the sampler and the grammar past it."""
        if self._mask_failure:
            raise self._mask_failure
        scored = None
        if isinstance(result, int):
            token = result
        elif isinstance(result, ScoredToken):
            token, scored = result.token, result
        else:
            is_masked = self._constraint or self._length < self._min_tokens
            token = self._sampler.choose(result, self._allowed_tokens() if is_masked else None)
        self._sampler.accept(token)
        if self._constraint:
            self._constraint.advance(token)
        if self._top_logprobs is not None and isinstance(result, np.ndarray):
            scored = score_token(result[: self._text_model.vocabulary], token, self._top_logprobs)
        return token, scored

    def _allowed_tokens(self) -> TokenSet:
        """Returns the tokens that the grammar and `min_tokens` allow next."""
        allowed = self._constraint.allowed() if self._constraint else np.ones(self._text_model.vocabulary, bool)
        if self._length < self._min_tokens:
            allowed[[token for token in self._end_tokens if token < len(allowed)]] = False
        elif self._end_tokens != self._text_model.end_tokens:
            # A grammar knows only the checkpoint's own end tokens. The others may come wherever those may.
            allowed[list(self._end_tokens)] = allowed[list(self._text_model.end_tokens)].any()
        return allowed

    def _allowed_tokens_for_device(self) -> TokenSet:
        """Keeps any failure for `advance`, since the device's step is under way for other sequences too."""
        try:
            return self._allowed_tokens()
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            self._mask_failure = error
            return np.ones(self._text_model.vocabulary, bool)
