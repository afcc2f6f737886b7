"""Takes the checkpoints that a sequence's plan asks for, as the sequence starts, computes its prompt, and stops."""

from preheat.backends.embedded.checkpoint_plan import step_cost_in_tokens
from preheat.backends.embedded.sequence import EngineSequence
from preheat.cache import Lease, StateKind


class Checkpointer:
    """A model has one if it keeps some of its state only at checkpoints."""

    def __init__(self, kind: StateKind, max_batch_tokens: int) -> None:
        self._is_recurrent = not kind.can_rewind
        self._spacing = 0 if kind.is_small else step_cost_in_tokens(max_batch_tokens)

    def start(self, sequence: EngineSequence, lease: Lease) -> None:
        """Completes the plan of a sequence that has just got its lease."""
        sequence.state_position = lease.cached if self._is_recurrent else None
        sequence.checkpoints.place(
            lease.cached,
            lease.lookup.known_tokens,
            self._spacing,
            has_free_cuts=not self._is_recurrent,
            max_position=sequence.write_options.max_cached_tokens,
        )

    def after_chunk(self, sequence: EngineSequence, lease: Lease, start: int) -> None:
        """Takes the checkpoints that lie in the chunk which a sequence has just computed from `start` on."""
        plan = sequence.checkpoints
        end = sequence.computed
        positions = plan.between(start, end)
        if start < sequence.prompt_length <= end and sequence.prompt_length not in positions:
            positions.append(sequence.prompt_length)  # This one serves only an exact repeat.
        if self._is_recurrent:
            positions = [position for position in positions if position == end == sequence.state_position]
        for position in positions:
            lease.commit(sequence.tokens, end)
            # A window's checkpoint at the prompt's end shares nearly all its pages, so evicting it first gains nothing.
            is_expendable = self._is_recurrent and position not in plan.positions
            lease.take_checkpoint(sequence.tokens, position, is_expendable=is_expendable)

    def stop(self, sequence: EngineSequence, lease: Lease, *, has_ended: bool) -> None:
        """Leaves the state of a sequence that has ended, or is preempted, to the cache.

        A step in flight has advanced recurrent state past the computed tokens. If it did so by the token that was
        sampled last, the checkpoint lies after that token.
        """
        position = sequence.state_position if self._is_recurrent else sequence.computed
        if position is not None and position <= len(sequence.tokens):
            needed = sequence.checkpoints.needed_positions(position, has_ended=has_ended)
            lease.commit(sequence.tokens, position)
            lease.take_checkpoint(sequence.tokens, position, is_last=True, is_expendable=position not in needed)
            lease.needed_positions = needed
            lease.history_length = sequence.checkpoints.history_length if has_ended else None
