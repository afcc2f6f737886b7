import random

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from preheat.errors import InvalidRequest
from preheat.text import template
from preheat.text.template import ChatTemplate
from tests.support.conversations import conversation_of, growing_messages, random_text
from tests.support.templates import FAMILIES, makers_template, makers_templates


def outcome(chat_template, variables):
    try:
        return chat_template.render(variables)
    except InvalidRequest as error:
        return f"refused: {error}"


def in_both_sandboxes(source):
    """Returns the template in our sandbox, and in Jinja's own."""
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(template, "TemplateSandbox", ImmutableSandboxedEnvironment)
        jinjas = ChatTemplate(source, special_tokens)
    return ChatTemplate(source, special_tokens), jinjas


def check_renderings(source):
    ours, jinjas = in_both_sandboxes(source)
    rng = random.Random(0)
    for messages in growing_messages(rng, 6, lambda: random_text(rng)):
        variables = ours.variables(conversation_of(messages))
        assert outcome(ours, variables) == outcome(jinjas, variables)


@pytest.mark.parametrize("family", ["Qwen3.5", "Gemma 4", "gpt-oss"])
def test_a_template_renders_as_in_jinjas_own_sandbox(family):
    check_renderings(makers_template(*FAMILIES[family]))


@pytest.mark.slow
def test_every_makers_template_renders_as_in_jinjas_own_sandbox():
    for source in makers_templates("trl").values():
        check_renderings(source)


@pytest.mark.parametrize(
    "expression",
    [
        "data.items is callable",
        "data._hidden",
        "data.absent is defined",
        "data.absent.deeper",
        "data.__class__.__mro__",
        "data.pop('items')",
        "data.update(items=2)",
        "data.get.__self__.clear()",
        "'{0.__class__.__mro__}'.format(data)",
        "namespace(write='{0.__class__.__mro__}'.format).write(data)",
        "namespace(_a=1)._a + 1",
        "namespace(a=1).__class__.__mro__",
        "'a b c'.split(' ', maxsplit=1)",
        "'a'.strip(1)",
        "[].append(1)",
    ],
)
def test_an_expression_is_allowed_or_refused_as_in_jinjas_own_sandbox(expression):
    source = "{% for _ in [0] %}{% set a = 1 %}{{ " + expression + " }}{% endfor %}"
    ours, jinjas = (outcome(each, {"data": {"items": 1, "_hidden": 2}}) for each in in_both_sandboxes(source))
    assert ours == jinjas
