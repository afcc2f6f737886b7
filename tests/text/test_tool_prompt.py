"""Writing tools into the text, for a template that knows none, loses no media."""

from preheat.chat import Conversation, Message, ToolCall
from preheat.text.tool_prompt import with_tools_as_text

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def spelled(message):
    return "".join(part.get("text", "[image]") for part in message.parts)


def test_an_image_in_a_tools_result_stays_inside_that_results_tags():
    screenshot = Message("tool", "The page:", parts=({"type": "text", "text": "The page:"}, IMAGE))
    [results] = with_tools_as_text(Conversation((screenshot, Message("tool", "done")))).messages
    assert results.role == "user"
    assert spelled(results) == (
        "<tool_response>\nThe page:[image]\n</tool_response>\n<tool_response>\ndone\n</tool_response>"
    )
    assert results.content == spelled(results).replace("[image]", "")


def test_a_message_with_an_image_keeps_its_calls():
    calling = Message("assistant", "", tool_calls=(ToolCall("call_1", "look", {}),), parts=(IMAGE,))
    [written] = with_tools_as_text(Conversation((calling,))).messages
    assert spelled(written) == '[image]<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
