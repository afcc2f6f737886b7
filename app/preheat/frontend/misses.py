"""Why a prompt's tokens were not cached, and where it left the prompts before it."""

from preheat.cache.index.lookup import Finding
from preheat.events import Cause, Divergence
from preheat.frontend.engine_request import Task
from preheat.frontend.input_processor import TaskMaker
from preheat.identity import TOKEN_BYTES, pack_tokens
from preheat.text.overlap import shared_start
from preheat.text.source_map import Place

_LONGEST_OPENING = 256  # tokens that a template may write before any of the request's
_SAME_TEXT = slice(16, 48)  # tokens after a difference; if another prompt has them too, it is this one, changed


async def lost_tokens(maker: TaskMaker, task: Task, finding: Finding, length: int, cached: int) -> dict[Cause, int]:
    """In the prompt's order."""
    held = max(finding.cached, cached)
    seen = max(finding.seen, held)
    written = max(min(task.terms.limit, length), seen)
    has_diverged = seen == finding.seen < written and await _has_diverged(maker, task, finding)
    lost: dict[Cause, int] = {
        "recomputed": held - cached,
        finding.loss: seen - held,
        "diverged" if has_diverged else "first_seen": written - seen,
        "not_written": length - written,
    }
    return {cause: tokens for cause, tokens in lost.items() if tokens > 0}


async def _has_diverged(maker: TaskMaker, task: Task, finding: Finding) -> bool:
    """Prompts that share only the template's opening are unrelated."""
    if not finding.other or finding.seen >= _LONGEST_OPENING:
        return bool(finding.other)
    later = pack_tokens(task.tokens[finding.seen :][_SAME_TEXT])
    if len(later) == (_SAME_TEXT.stop - _SAME_TEXT.start) * TOKEN_BYTES and later in pack_tokens(finding.other):
        return True
    places = await maker.places(task)
    return finding.seen > (await maker.tokens_before(task, places[0].start) if places else 1)


async def locate(maker: TaskMaker, task: Task, finding: Finding) -> Divergence:
    prompter = maker.prompter
    ours = await prompter.decode(task.tokens)
    theirs = await prompter.decode([*task.tokens[: finding.seen], *finding.other])
    at = shared_start(ours, theirs)
    places = await maker.places(task, decoded=ours)
    place = _place_at(places, at)
    if place is None:
        return Divergence.between(task.request.place, None if places else at, ours, theirs, at)
    return Divergence.between(place.origin.place, place.character(at), ours, theirs, at)


def _place_at(places: list[Place], at: int) -> Place | None:
    """The part that holds this character, or that ends too soon for it. What the template writes is the next part's."""
    return next((place for place in places if at <= place.end), places[-1] if places else None)
