"""Why a prompt's tokens were not cached, and where it left the prompts before it."""

from preheat.cache import LookupResult
from preheat.events import Cause, Divergence
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.input_processor import InputProcessor
from preheat.text.overlap import shared_start
from preheat.text.source_map import PromptSpan
from preheat.utils.tokens import TOKEN_BYTES, pack_tokens

_LONGEST_OPENING = 256  # tokens that a template may write before any of the request's
_SAME_TEXT = slice(16, 48)  # tokens after a difference; if another prompt has them too, it is this one, changed


async def lost_tokens(
    input_processor: InputProcessor, task: EngineRequest, lookup: LookupResult, length: int, cached: int
) -> dict[Cause, int]:
    """In the prompt's order."""
    held = max(lookup.cached, cached)
    seen = max(lookup.known_tokens, held)
    written = max(min(task.write_options.max_cached_tokens, length), seen)
    has_diverged = seen == lookup.known_tokens < written and await _has_diverged(input_processor, task, lookup)
    lost: dict[Cause, int] = {
        "recomputed": held - cached,
        lookup.loss: seen - held,
        "diverged" if has_diverged else "first_seen": written - seen,
        "not_written": length - written,
    }
    return {cause: tokens for cause, tokens in lost.items() if tokens > 0}


async def _has_diverged(input_processor: InputProcessor, task: EngineRequest, lookup: LookupResult) -> bool:
    """Prompts that share only the template's opening are unrelated."""
    if not lookup.other_continuation or lookup.known_tokens >= _LONGEST_OPENING:
        return bool(lookup.other_continuation)
    later = pack_tokens(task.tokens[lookup.known_tokens :][_SAME_TEXT])
    if len(later) == (_SAME_TEXT.stop - _SAME_TEXT.start) * TOKEN_BYTES and later in pack_tokens(
        lookup.other_continuation
    ):
        return True
    return lookup.known_tokens > await input_processor.codec.run(_opening_length, input_processor, task)


def _opening_length(input_processor: InputProcessor, task: EngineRequest) -> int:
    """Counts the tokens that the template writes before any of the request's. A raw prompt has its start token."""
    places = input_processor.places(task)
    return input_processor.tokens_before(task, places[0].start) if places else 1


def locate(input_processor: InputProcessor, task: EngineRequest, lookup: LookupResult) -> Divergence:
    """Finds the field and the character at which a prompt leaves the cached one. It blocks on the codec."""
    codec = input_processor.codec
    ours = codec.decode(task.tokens)
    theirs = codec.decode([*task.tokens[: lookup.known_tokens], *lookup.other_continuation])
    at = shared_start(ours, theirs)
    places = input_processor.places(task, decoded=ours)
    place = _place_at(places, at)
    if place is None:
        return Divergence.between(task.request.prompt_field, None if places else at, ours, theirs, at)
    return Divergence.between(place.source.json_path, place.character(at), ours, theirs, at)


def _place_at(places: list[PromptSpan], at: int) -> PromptSpan | None:
    """The part that holds this character, or that ends too soon for it. What the template writes is the next part's."""
    return next((place for place in places if at <= place.end), places[-1] if places else None)
