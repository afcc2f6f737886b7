"""Explains a cache miss: why a prompt's tokens were computed, and where the prompt differs from an earlier one."""

from preheat.cache import LookupResult
from preheat.events import Cause, Divergence
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.input_processor import InputProcessor
from preheat.text.overlap import common_prefix_length
from preheat.text.source_map import PromptSpan
from preheat.utils.tokens import TOKEN_BYTES, pack_tokens

_MAX_PREAMBLE_TOKENS = 256  # a template is taken to write no more than this before any of the request's text
_SAMPLE_OFFSET_TOKENS = 16  # the sample that tells an edited prompt from a new one starts this far past the difference
_SAMPLE_TOKENS = 32


async def lost_tokens(
    input_processor: InputProcessor, engine_request: EngineRequest, lookup: LookupResult, length: int, cached: int
) -> dict[Cause, int]:
    """Counts the tokens that missed, by cause, for a prompt of `length` tokens of which `cached` hit.

    The causes are consecutive stretches of the prompt, and are returned in that order:

        0 ... cached ........... held_end ........... known_end ...................... written_end ........... length
         hit        recomputed            lookup.loss           diverged or first_seen             not_written
    """
    held_end = max(lookup.cached, cached)
    known_end = max(lookup.known_tokens, held_end)
    written_end = max(min(engine_request.write_options.max_cached_tokens, length), known_end)
    leaves_known_prefix = known_end == lookup.known_tokens and known_end < written_end
    has_diverged = leaves_known_prefix and await _has_diverged(input_processor, engine_request, lookup)
    cause_of_new_tokens: Cause = "diverged" if has_diverged else "first_seen"
    lost: dict[Cause, int] = {
        "recomputed": held_end - cached,
        lookup.loss: known_end - held_end,
        cause_of_new_tokens: written_end - known_end,
        "not_written": length - written_end,
    }
    return {cause: tokens for cause, tokens in lost.items() if tokens > 0}


def locate(input_processor: InputProcessor, engine_request: EngineRequest, lookup: LookupResult) -> Divergence:
    """Finds the field and the character at which a prompt first differs from the cached one. It blocks on the codec."""
    codec = input_processor.codec
    text = codec.decode(engine_request.tokens)
    cached_text = codec.decode([*engine_request.tokens[: lookup.known_tokens], *lookup.other_continuation])
    offset = common_prefix_length(text, cached_text)
    spans = input_processor.spans(engine_request, decoded=text)
    if not spans:
        return Divergence.between(engine_request.request.prompt_field, offset, text, cached_text, offset)
    span = _span_at(spans, offset)
    return Divergence.between(span.source.json_path, span.character(offset), text, cached_text, offset)


async def _has_diverged(input_processor: InputProcessor, engine_request: EngineRequest, lookup: LookupResult) -> bool:
    """Says whether the prompt is a changed form of a cached one, and not simply new.

    Prompts that share only the template's preamble are unrelated, unless they agree again after their difference.
    """
    if not lookup.other_continuation:
        return False
    if lookup.known_tokens >= _MAX_PREAMBLE_TOKENS or _agrees_after_difference(engine_request, lookup):
        return True
    preamble_length = await input_processor.codec.run(_preamble_length, input_processor, engine_request)
    return lookup.known_tokens > preamble_length


def _agrees_after_difference(engine_request: EngineRequest, lookup: LookupResult) -> bool:
    """Says whether a sample of the tokens that follow the difference also occurs in the cached prompt."""
    start = lookup.known_tokens + _SAMPLE_OFFSET_TOKENS
    sample = pack_tokens(engine_request.tokens[start : start + _SAMPLE_TOKENS])
    return len(sample) == _SAMPLE_TOKENS * TOKEN_BYTES and sample in pack_tokens(lookup.other_continuation)


def _preamble_length(input_processor: InputProcessor, engine_request: EngineRequest) -> int:
    """Counts the tokens that the template writes before any of the request's. A raw prompt has its start token."""
    spans = input_processor.spans(engine_request)
    return input_processor.tokens_before(engine_request, spans[0].start) if spans else 1


def _span_at(spans: list[PromptSpan], offset: int) -> PromptSpan:
    """Returns the span to blame for a difference at this character: the one that holds it, or ends right before it.

    What the template writes between two spans counts for the later one, and what it writes after all for the last.
    """
    for span in spans:
        if offset <= span.end:
            return span
    return spans[-1]
