import pytest

from preheat.chat import Conversation, GenerationRequest, Message, Tool
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.text_model import read_text_model
from preheat.identity import CacheScope
from tests.support.engine import IDENTITY
from tests.support.models import tiny


@pytest.mark.parametrize("opener_token", [0, 7])
def test_a_reply_that_may_not_call_its_tools_has_the_opening_token_banned_whatever_its_id(monkeypatch, opener_token):
    codec = read_text_model(tiny("qwen3"))
    monkeypatch.setattr(type(codec), "token_of", lambda self, spelling: opener_token)
    conversation = Conversation((Message("user", "Hello"),), (Tool("search"),))
    [prepared] = InputProcessor(codec, IDENTITY, 2048).process(GenerationRequest([conversation]), CacheScope("a"))
    assert prepared.request.sampling.logit_bias == {opener_token: -100}
