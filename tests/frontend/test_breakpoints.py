import random

import pytest

from preheat.frontend.breakpoints import breakpoint_offsets
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.text_model import read_text_model
from preheat.text.source_map import SourceMap
from tests.support.conversations import conversation_of, growing_messages
from tests.support.engine import IDENTITY
from tests.support.models import altered, tiny
from tests.support.templates import makers_template

TEMPLATES = ["qwen3", "qwen3_5_think", "llama3_1", "gemma4", "gptoss", "glm4moe", "mistral_v3", "deepseekv3_v2"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_breakpoint_is_where_the_whole_source_map_has_it_and_often_takes_no_rendering(tmp_path, name):
    folder = altered("qwen3", tmp_path)
    (folder / "chat_template.jinja").write_text(makers_template(name))
    render = InputProcessor(read_text_model(folder), IDENTITY, 10**6).renderer.render
    rng = random.Random(0)

    def text():
        unique = f"This is the text with the number {rng.random()}"
        return rng.choice(
            [*4 * [unique], f" {unique}\n\n", f'{unique} "quoted"', "Yes", "The same text comes back." * 2]
        )

    renderings = []
    turns = [messages for _ in range(5) for messages in growing_messages(rng, 6, text)]
    for messages in turns:
        for ttl, message in enumerate(rng.sample(messages, 2), start=1):
            message["cache_control"] = {"ttl": f"{ttl}m"}
        conversation = conversation_of(messages)
        rendered, source_map = render(conversation), SourceMap(conversation)
        spans = source_map.spans(render(source_map.conversation), rendered)
        found = breakpoint_offsets(conversation, rendered, lambda marked: renderings.append(marked) or render(marked))
        assert found == [(span.end, span.source.ttl) for span in spans if span.source.ttl]
    assert 0 < len(renderings) < len(turns)


def test_many_breakpoints_take_one_rendering_and_not_a_search_each():
    render = InputProcessor(read_text_model(tiny("qwen3")), IDENTITY, 10**6).renderer.render
    parts = [{"text": f"This is the text with the number {number:03}.", "cache_control": {}} for number in range(100)]
    conversation, renderings = conversation_of([{"role": "user", "content": parts}]), []
    rendered = render(conversation)
    found = breakpoint_offsets(conversation, rendered, lambda marked: renderings.append(marked) or render(marked))
    assert [rendered[:end][-4:] for end, _ in found] == [f"{number:03}." for number in range(100)]
    assert len(renderings) == 1
