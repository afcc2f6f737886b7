"""One choice's reply, from logits to text."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from preheat.devices.base import Floats, SamplingStep
from preheat.errors import RequestError, Unavailable
from preheat.events import Logprob
from preheat.frontend.engine_request import EngineRequest, PrefillDone, SequenceFinished, TextChunk
from preheat.frontend.sampling import Sampler
from preheat.frontend.text_model import TextModel
from preheat.text.detokenizer import Detokenizer
from preheat.text.grammar import Constraint, needs_constraint

logger = logging.getLogger(__name__)

Emit = Callable[[Any], None]
"""Takes an `Output`. The embedded engine also sends a `RequestError` this way."""


async def constraint_for(task: EngineRequest, text: TextModel) -> Constraint | None:
    """It also gets the vocabulary's bytes ready for a task that needs them, which the device's thread must not do."""
    format_ = task.request.constraint
    is_needed = needs_constraint(format_, len(task.conversation.tools) if task.conversation else 0)
    if not is_needed and task.request.logprobs is None:
        return None
    vocabulary = await asyncio.to_thread(lambda: text.byte_vocabulary)
    if not is_needed:
        return None
    tool_format = task.tool_format
    if task.conversation and task.conversation.variables.get("enable_thinking") is False and not task.is_thinking:
        tool_format = replace(tool_format, thinking=None)
    return await asyncio.to_thread(Constraint.of, vocabulary, format_, tool_format, thinking=task.is_thinking)


class SequenceDecoder:
    def __init__(
        self, task: EngineRequest, choice: int, text: TextModel, context: int, constraint: Constraint | None, emit: Emit
    ) -> None:
        self.emit = emit
        self.ending: SequenceFinished | None = None
        """Set with the last token. The engine sends it once the sequence's pages are back in the cache."""
        self._sampler = Sampler(task.sampling(choice), text.defaults, task.tokens, text.vocabulary)
        self._constraint = constraint
        self._model = text
        self._text = Detokenizer(
            text.tokenizer, task.request.stop, task.markers, () if task.conversation else task.tokens
        )
        self._alternatives = task.request.logprobs
        self._limit = task.max_tokens(context)
        self._length = 0

    @property
    def draw(self) -> SamplingStep | None:
        """The next choice, if it needs no logits here."""
        return None if self._constraint or self._alternatives is not None else self._sampler.draw

    def advance(self, result: Floats | int, prefilled: PrefillDone) -> int:
        """Takes the next token, or chooses it from its logits, and sends the text that it completes.

        Whatever goes wrong in that is this reply's alone, so it raises only a `RequestError`.
        """
        try:
            return self._advance(result, prefilled)
        except RequestError:
            raise
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            logger.exception("A reply could not be sampled or decoded")
            raise Unavailable("This reply could not be sampled or decoded. The server's log has the cause.") from error

    def _advance(self, result: Floats | int, prefilled: PrefillDone) -> int:
        allowed = self._constraint.allowed() if self._constraint else None
        token = result if isinstance(result, int) else self._sampler.choose(result, allowed)
        self._sampler.accept(token)
        if self._constraint:
            self._constraint.advance(token)
        if self._length == 0:
            self.emit(prefilled)
        self._length += 1
        ended = token in self._model.end_tokens
        text = "" if ended else self._text.push(token)
        if ended or self._text.stopped or self._length == self._limit:
            text += self._text.flush()
            self.ending = SequenceFinished("stop" if ended or self._text.stopped else "length", self._length)
        logprobs = []
        if not (ended or self._alternatives is None or isinstance(result, int)):
            logprobs.append(self._logprob(result, token, self._alternatives))
        if text or logprobs:
            self.emit(TextChunk(text, self._length, logprobs))
        return token

    def _logprob(self, logits: Floats, token: int, alternatives: int) -> Logprob:
        """The model's own, before any bias, penalty, constraint or temperature."""
        scores = logits[: self._model.vocabulary] - logits[: self._model.vocabulary].max()
        scores = (scores - np.log(np.exp(scores).sum())).clip(min=-9999)
        best = np.argpartition(-scores, alternatives)[:alternatives]
        spelled = self._model.byte_vocabulary.tokens
        top = [Logprob(spelled[other], float(scores[other])) for other in best[np.argsort(-scores[best])].tolist()]
        return Logprob(spelled[token], float(scores[token]), top)
