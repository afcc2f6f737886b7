"""Decides where a sequence takes checkpoints, on a model whose state cannot be cut at any token.

Checkpoints are few: where the system prompt and tools end, before the generation prompt, at breakpoints, where prompts
were seen to branch, and at the ends of the prompt and of the reply. Recurrent state can be copied only between steps,
so each checkpoint inside a prompt cuts its prefill into another step, and must be worth that.
"""

from collections.abc import Iterable

from preheat.frontend.landmarks import PromptLandmarks

_MIN_FIRST_SPACING = 32  # Near a prompt's start, a checkpoint need only save this many tokens, and double the hit.
_MAX_SPACING = 128
_STEPS_PER_BATCH = 16  # However short a step is, it takes about as long as one part in this many of a full batch.


def step_cost_in_tokens(max_batch_tokens: int) -> int:
    """Estimates how many tokens of a prompt a device computes in the time that one more step takes."""
    return min(max_batch_tokens // _STEPS_PER_BATCH, _MAX_SPACING)


class CheckpointPlan:
    """Besides these `positions`, a sequence takes a checkpoint at its prompt's end, and wherever it stops."""

    def __init__(
        self, prompt_length: int, landmarks: PromptLandmarks = PromptLandmarks(), positions: Iterable[int] = ()
    ) -> None:
        self.positions = set(positions)
        """The sequence takes a checkpoint at each of these."""
        self._prompt_length = prompt_length
        self._landmarks = landmarks
        self.history_length = prompt_length - landmarks.transient_tokens
        """The conversation's next turn shares at least this many of the prompt's tokens."""
        self._branches = {landmarks.system_length, self.history_length}  # Later prompts are expected to branch here.

    def place(self, cached: int, known_tokens: int, spacing: int, *, has_free_cuts: bool, max_position: int) -> None:
        """Adds the positions that lie at least `spacing` tokens after the checkpoint before, as a sequence starts.

        The cache has seen `known_tokens` of the prompt. Where it branches off an earlier one, a later prompt may too.
        Nothing may be cached after `max_position`. A model `has_free_cuts` if a checkpoint costs it no extra step.
        """
        if known_tokens > cached:
            self._branches.add(min(known_tokens, self._prompt_length))
        for position in sorted(self._branches):
            previous = max([cached, *(each for each in self.positions if each <= position)])
            is_free = position == self._prompt_length or (has_free_cuts and position == self.history_length)
            if is_free or position - previous >= max(min(spacing, max(previous, _MIN_FIRST_SPACING)), 1):
                self.positions.add(position)
        self.positions = {position for position in self.positions if position <= max_position}

    def between(self, start: int, end: int) -> list[int]:
        """Returns the positions after `start` and up to `end`, in order."""
        return sorted(position for position in self.positions if start < position <= end)

    def needed_positions(self, length: int, *, has_ended: bool) -> set[int]:
        """Returns where later prompts are expected to branch off a sequence that stops after `length` tokens."""
        is_end_needed = not has_ended or self._landmarks.keeps_reply or length < self._prompt_length
        return self.positions | self._branches | ({length} if is_end_needed else set())
