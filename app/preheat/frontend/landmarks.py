"""Finds a prompt's landmarks: the positions where later prompts will branch off it, and so where checkpoints belong.

A chat template is a program, so the only way to know is to render made-up conversations and compare their tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from preheat.chat import Conversation, Message
from preheat.text.messages import count_leading_instructions
from preheat.utils.tokens import common_prefix

Tokenize = Callable[[Conversation], Sequence[int]]
"""It returns a made-up conversation's tokens, or none if the chat template refuses the conversation."""

_QUESTION = Message("user", "\ue000")  # a private-use character, with which no real question starts
_NEXT_TURN = (Message("assistant", "A reply."), Message("user", "A question."))
_RETYPED_TOKENS = 8  # A keystroke may delete so many of the tokens before the cursor, or cut them differently.
_CURSOR_GRID = 64  # The checkpoint before a cursor lies on a multiple of this, so that most keystrokes need no new one.


class PromptLandmarks(NamedTuple):
    """The defaults are those of a raw prompt, of which it is known only that later ones may continue it."""

    system_length: int = 0
    """A new conversation with the same system prompt and tools, or an editor's next prompts, share so many tokens."""
    transient_tokens: int = 0
    """This many of the prompt's last tokens are gone once the reply is history, as `<think>` is."""
    keeps_reply: bool = True
    """The next prompt may go on from the reply's end. It cannot if the template is sure to rewrite the turn."""


def cursor_landmarks(cursor: int, prompt_length: int) -> PromptLandmarks:
    """Returns the landmarks of a fill-in-the-middle prompt, whose successors differ from it just before the cursor."""
    stable_length = max(cursor - _RETYPED_TOKENS, 0) // _CURSOR_GRID * _CURSOR_GRID
    return PromptLandmarks(stable_length, prompt_length - cursor, keeps_reply=False)


def new_conversation_like(conversation: Conversation) -> Conversation:
    """Returns a conversation that has this one's system text and tools, and then a question of its own."""
    system_messages = conversation.messages[: count_leading_instructions(conversation.messages)]
    return replace(conversation, messages=(*system_messages, _QUESTION), continues_final_message=False)


def first_turn_like(conversation: Conversation) -> Conversation:
    """Returns the shortest conversation that has this one's generation prompt."""
    return Conversation((_QUESTION,), variables=conversation.variables)


def count_transient_tokens(first_turn: Conversation, tokenize: Tokenize) -> int:
    """Returns how many of a first turn's last tokens are not in the prompt of the second."""
    first_prompt = tokenize(first_turn)
    second_prompt = tokenize(replace(first_turn, messages=(*first_turn.messages, *_NEXT_TURN)))
    return len(first_prompt) - common_prefix(first_prompt, second_prompt) if second_prompt else 0


def find_landmarks(conversation: Conversation, tokens: Sequence[int], tokenize: Tokenize) -> PromptLandmarks:
    """Returns the landmarks of a conversation whose prompt has these tokens."""
    system_length = common_prefix(tokenize(new_conversation_like(conversation)), tokens)
    if conversation.continues_final_message:
        return PromptLandmarks(system_length)
    transient_tokens = count_transient_tokens(first_turn_like(conversation), tokenize)
    # Such templates keep the reasoning for as long as a turn goes on with tool calls.
    return PromptLandmarks(system_length, transient_tokens, not transient_tokens or bool(conversation.tools))
