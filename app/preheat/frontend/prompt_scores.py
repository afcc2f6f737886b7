"""Collects the logprobs of a prompt's own tokens, which `echo` with `logprobs` asks for."""

import math
from collections.abc import Iterable, Sequence

from preheat.devices.batch import ScoredToken
from preheat.events import MIN_LOGPROB, Logprob
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.sampling import bad_logits
from preheat.frontend.text_model import TextModel


class PromptScores:
    """The logits at each position score the token at the next. An engine adds them in order, as it prefills."""

    def __init__(self, prompt: Sequence[int], top_count: int, text_model: TextModel) -> None:
        self.top_count = top_count
        self.vocabulary = text_model.vocabulary
        self._prompt = prompt
        self._token_bytes = text_model.byte_vocabulary.tokens
        self.logprobs = [Logprob(self._token_bytes[prompt[0]], math.nan)]
        """Each token that has been scored has an entry. Nothing predicts the first, so its logprob is not a number."""

    @property
    def position(self) -> int:
        """The logits at this position are needed next, so a prefill may resume here but no later."""
        return len(self.logprobs) - 1

    @property
    def is_complete(self) -> bool:
        return len(self.logprobs) == len(self._prompt)

    def next_tokens(self, end: int) -> Sequence[int]:
        """Returns the tokens that the logits from `position` up to `end` score."""
        return self._prompt[self.position + 1 : end + 1]

    def add(self, scored_tokens: Iterable[ScoredToken]) -> None:
        for scored in scored_tokens:
            if math.isnan(scored.logprob):
                raise bad_logits()
            self.logprobs.append(spell_logprobs(scored, self._token_bytes))


def scores_for(engine_request: EngineRequest, choice: int, text_model: TextModel) -> PromptScores | None:
    """Returns empty scores if this choice is to score its prompt. The first choice does that for them all."""
    request = engine_request.request
    if choice > 0 or not request.scores_prompt:
        return None
    return PromptScores(engine_request.tokens, request.logprobs or 0, text_model)


def spell_logprobs(scored: ScoredToken, token_bytes: Sequence[bytes]) -> Logprob:
    """Replaces the ids of a token and of its alternatives with their bytes."""
    top = [Logprob(token_bytes[token], max(logprob, MIN_LOGPROB)) for token, logprob in scored.top]
    return Logprob(token_bytes[scored.token], max(scored.logprob, MIN_LOGPROB), top)
