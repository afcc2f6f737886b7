"""Makes seeded conversations of an agent, whose texts have all that might move a token's boundary."""

import json

from preheat.api.openai.chat import ChatTranslator
from preheat.api.translator import TranslatorInput
from tests.support.tools import WEATHER

PIECES = [*" \n\t.x7'\"\\{é東🙂\u0301\x02\x03▁", "  ", "\n\n", "word", " the", "'s", "<think>", "</think>", "<|", "|>"]
SPELLINGS = ["<|im_end|>", "<|im_start|>", "<|eot_id|>", "</s>", "[INST]"]


def random_text(rng, pieces=PIECES):
    return "".join(rng.choices(pieces, k=rng.randrange(12)))


def growing_messages(rng, turns, text):
    """Yields a chat's messages at each of its turns, with texts from the function `text`. Some turns edit one."""
    messages = [{"role": "system", "content": text()}, {"role": "user", "content": text()}]
    for turn in range(turns):
        yield json.loads(json.dumps(messages))
        reply = {"role": "assistant", "content": text(), "reasoning_content": rng.choice([None, text()])}
        if rng.random() < 0.5:
            call = {"id": f"call{turn:05}", "function": {"name": "weather", "arguments": json.dumps({"city": text()})}}
            messages += [
                reply | {"tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": text()},
            ]
        else:
            messages += [reply, {"role": "user", "content": text()}]
        if rng.random() < 0.2:
            rng.choice(messages)["content"] = text()


def conversation_of(messages):
    """Returns the conversation of a chat request with these messages and one tool."""
    return ChatTranslator(TranslatorInput({"messages": messages, "tools": [WEATHER]}, "", 100)).request.conversation
