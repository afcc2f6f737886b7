"""Tests the caching of conversations that hold an image."""

import base64

import pytest

from tests.support.chat import ask, cached, post, prompt_tokens, user, words
from tests.support.gguf_files import write_projector
from tests.support.managed import LOGPROBS, SYSTEM, Conversation, assert_same_logprobs, details, serve
from tests.support.messages import count_tokens, create, prompt_length

pytestmark = pytest.mark.usefixtures("llama_server")


def messages_with_image(url):
    """Returns messages with text both before and after an image."""
    return [SYSTEM, *user(["What is this?", {"type": "image_url", "image_url": {"url": url}}, words(200, 0)])]


def picture(step):
    """Returns the `data:` URL of a 16 by 16 image, whose pixels differ for each `step`."""
    pixels = bytes(number * step % 256 for number in range(16 * 16 * 3))
    return "data:image/x-portable-pixmap;base64," + base64.b64encode(b"P6 16 16 255 " + pixels).decode()


@pytest.fixture
def projector(tmp_path):
    """Returns the flag that gives llama-server a tiny vision encoder."""
    return f"--mmproj {write_projector(tmp_path / 'mmproj.gguf')}"


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "gemma2"])
def test_a_conversation_keeps_its_slot_and_no_other_gets_its_image(gguf, tmp_path, projector, architecture):
    conversations = [Conversation(number, **LOGPROBS) for number in range(2)]
    with serve(gguf[architecture], tmp_path / "cache", f"{projector} -np 3") as server:
        for number, conversation in enumerate(conversations):
            conversation.messages = [
                *messages_with_image(picture(number + 1)),
                {"role": "assistant", "content": "A pattern."},
            ]
            answer, _ = conversation.turn(server)
            assert cached(answer) < len(SYSTEM["content"]) + 40
        for conversation in conversations * 2:
            before = conversation.last
            answer, _ = conversation.turn(server)
            assert cached(answer) >= prompt_tokens(before) - 4
        for conversation in conversations:
            cold = conversation.cold(server)
            assert cached(cold) == 0
            assert_same_logprobs(conversation.last, cold)
        assert details(server)["media_requests"] == 8


def test_the_text_before_an_image_is_cached(gguf, tmp_path, projector):
    with serve(gguf["llama"], tmp_path / "cache", f"{projector} -np 1") as server:
        ask(server, messages=messages_with_image(picture(1)))
        warm, cold = (ask(server, key, messages=messages_with_image(picture(2)), **LOGPROBS) for key in (None, "other"))
        assert cached(warm) > len(SYSTEM["content"])
        assert cached(cold) == 0
        assert_same_logprobs(warm, cold)
        assert "data: URL" in post(server, messages=messages_with_image(f"{server.url}/health")).text
        can_save = details(server)["cache_mode"] != "slot affinity"
        assert can_save or "slots cannot be saved" in server.log  # older builds cannot, with a projector
    with serve(gguf["llama"], tmp_path / "cache", projector) as server:
        after_restart = ask(server, messages=messages_with_image(picture(3)))
        assert (cached(after_restart) > len(SYSTEM["content"])) == can_save


def test_the_messages_api_gives_the_model_images_from_a_user_and_from_a_tool(gguf, tmp_path, projector):
    def image(step):
        data = picture(step).partition(",")[2]
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    with serve(gguf["llama"], tmp_path / "cache", projector) as server:
        chat = ask(server, messages=user([{"type": "image_url", "image_url": {"url": picture(1)}}, "What?"]))
        messages = user([image(1), {"type": "text", "text": "What?"}])
        assert count_tokens(server, messages=messages) == prompt_length(create(server, messages=messages))
        assert count_tokens(server, messages=messages) == prompt_tokens(chat)

        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [image(2)]}
        before = details(server)["media_requests"]
        create(server, messages=[*user("Look."), call, *user([result])])
        assert details(server)["media_requests"] == before + 1
