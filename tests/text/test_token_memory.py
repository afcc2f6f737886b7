import asyncio
import itertools
import json
import random
import re
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from preheat.chat import CacheControl, Conversation, GenerationRequest, Message, Sampling
from preheat.config import Settings
from preheat.errors import InvalidRequest
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.text_model import TextModel, read_text_model
from preheat.gateway import Gateway
from preheat.identity import CacheScope, derive_namespace
from preheat.text.formats.spelling import MARKER
from preheat.text.template import ChatTemplate
from preheat.text.token_memory import TokenMemory
from preheat.text.tokenizer import ChatTokenizer
from preheat.utils.tokens import common_prefix
from tests.support.conversations import PIECES, SPELLINGS, conversation_of, growing_messages, random_text
from tests.support.engine import IDENTITY
from tests.support.models import FAMILIES, tiny
from tests.support.templates import makers_templates

NAMESPACE = derive_namespace(IDENTITY, CacheScope("a"))
CHAT = Conversation((Message("system", "Be brief."), Message("user", "Hello")))


def check_turns(rng, tokenizer, render, turns):
    """Compares each turn's tokens, and those of a start of it, with the tokens of the whole text."""
    memory = TokenMemory(tokenizer)
    for messages in growing_messages(rng, turns, lambda: random_text(rng, PIECES + SPELLINGS)):
        rendered = render(conversation_of(messages))
        for text in (rendered, rendered[: rng.randrange(len(rendered))]):
            assert memory.encode(text, NAMESPACE) == tokenizer.encode(text)


def check_model(folder, turns):
    model = read_text_model(folder)
    check_turns(random.Random(0), model.tokenizer, InputProcessor(model, IDENTITY, 10**6).renderer.render, turns)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_turn_has_the_tokens_of_its_whole_prompt(family):
    check_model(tiny(family), turns=25)


@pytest.mark.parametrize("family", ["qwen3", "llama3", "mistral"])
def test_the_tokens_before_a_character_are_those_shared_with_the_text_before_it(family):
    model, rng = read_text_model(tiny(family)), random.Random(0)
    *_, messages = growing_messages(rng, 6, lambda: random_text(rng))
    rendered = InputProcessor(model, IDENTITY, 10**6).renderer.render(conversation_of(messages))
    tokens = model.tokenizer.encode(rendered)
    in_aliases = {
        offset
        for alias in re.finditer(r"\x02\w{26,}\x03", rendered)
        for offset in range(alias.start() + 1, alias.end())
    }
    for offset in set(range(len(rendered) + 1)) - in_aliases:
        expected = common_prefix(model.tokenizer.encode(rendered[:offset]), tokens)
        assert model.tokens_before(offset, rendered, tokens, NAMESPACE) == expected


def test_each_turn_of_smollm2_has_the_tokens_of_its_whole_prompt(smollm2):
    check_model(smollm2, turns=25)


@pytest.mark.slow
def test_each_turn_has_the_tokens_of_its_whole_prompt_in_every_makers_template():
    rng = random.Random(0)
    templates = makers_templates("trl")
    refused = []
    for name, source in templates.items():
        tokenizer = Tokenizer.from_file(tiny(rng.choice(FAMILIES)) / "tokenizer.json")
        tokenizer.add_special_tokens(sorted(set(MARKER.findall(source))))
        chat_tokenizer = ChatTokenizer(tokenizer, ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}))
        model = TextModel(chat_tokenizer, frozenset(), Sampling(), chat_tokenizer.size)
        try:
            check_turns(rng, chat_tokenizer, InputProcessor(model, IDENTITY, 10**6).renderer.render, turns=6)
        except InvalidRequest:
            refused.append(name)
    assert len(refused) < len(templates) / 10, refused


NORMALIZERS = [
    None,
    {"type": "NFKC"},
    {"type": "Strip", "strip_left": True, "strip_right": True},
    {"type": "Prepend", "prepend": "▁"},
]


@pytest.mark.parametrize(("family", "normalizer"), list(itertools.product(["qwen3", "mistral"], NORMALIZERS)), ids=str)
def test_the_tokens_are_the_whole_prompts_whatever_the_added_tokens_strip_or_normalize(family, normalizer):
    rng = random.Random(0)
    spec = json.loads((tiny(family) / "tokenizer.json").read_text()) | {"normalizer": normalizer}
    pieces = PIECES + 4 * [token["content"] for token in spec["added_tokens"]]
    for _ in range(12):
        for token in spec["added_tokens"]:
            token |= {flag: rng.random() < 0.3 for flag in ("lstrip", "rstrip", "normalized", "single_word")}
        for _ in range(2):
            source = "{% raw %}" + "".join(random_text(rng, pieces) for _ in range(30)) + "{% endraw %}"
            tokenizer = ChatTokenizer(Tokenizer.from_str(json.dumps(spec)), ChatTemplate(source, {}))
            rendered = tokenizer.render(CHAT)
            segments = tokenizer.segments(rendered)
            memory = TokenMemory(tokenizer)
            for _ in range(5):  # each segment comes after others than those with which it was first tokenized
                text = "".join(rng.sample(segments[:1], rng.randrange(2)) + rng.choices(segments[1:] or [""], k=9))
                assert memory.encode(text, NAMESPACE) == tokenizer.encode(text)


def watched(tokenizer):
    """Returns a list that gains the number of segments whenever the tokenizer is given some."""
    counts = []
    encode_segments = tokenizer.encode_segments
    tokenizer.encode_segments = lambda segments: counts.append(len(segments)) or encode_segments(segments)
    return counts


@pytest.fixture
def tokenizer():
    return read_text_model(tiny("qwen3")).tokenizer


def test_a_turn_tokenizes_only_its_new_messages(tokenizer):
    memory, counts = TokenMemory(tokenizer), watched(tokenizer)
    memory.encode(tokenizer.render(CHAT), NAMESPACE)
    later = Conversation((*CHAT.messages, Message("assistant", "Hi"), Message("user", "Bye")))
    memory.encode(tokenizer.render(later), NAMESPACE)
    assert counts[1:] == [2]


@pytest.mark.parametrize("scope", [CacheScope("b"), CacheScope("a", "salt")])
def test_another_namespace_is_spared_no_work(tokenizer, scope):
    memory, counts = TokenMemory(tokenizer), watched(tokenizer)
    for namespace in (NAMESPACE, NAMESPACE, derive_namespace(IDENTITY, scope)):
        memory.encode(tokenizer.render(CHAT), namespace)
    assert counts == [4, 4]


def test_a_flood_stays_within_the_budget_and_leaves_another_tenants_entries(tokenizer):
    memory, counts = TokenMemory(tokenizer, budget=20_000), watched(tokenizer)
    memory.encode(tokenizer.render(CHAT), NAMESPACE)
    flood = [f"{number}" * 500 for number in range(50)]
    for text in [*flood, flood[0]]:
        memory.encode(text, derive_namespace(IDENTITY, CacheScope("b")))
    memory.encode(tokenizer.render(CHAT), NAMESPACE)
    assert counts == [4] + [1] * 51


def test_entries_expire(tokenizer, monkeypatch):
    memory, counts = TokenMemory(tokenizer), watched(tokenizer)
    memory.max_age = 60
    for now in (1000, 1059, 1061):
        monkeypatch.setattr("preheat.text.token_memory.time", SimpleNamespace(monotonic=lambda now=now: now))
        memory.encode("Hello", NAMESPACE)
    assert counts == [1, 1]


def test_a_prompt_that_a_purge_overtakes_is_not_remembered(tokenizer):
    memory = TokenMemory(tokenizer)
    encode_segments = tokenizer.encode_segments
    tokenizer.encode_segments = lambda segments: memory.forget("a") or encode_segments(segments)
    memory.encode("Hello", NAMESPACE)
    counts = watched(tokenizer)
    memory.encode("Hello", NAMESPACE)
    assert counts == [1]


def test_a_prompt_that_is_not_to_be_cached_is_not_remembered():
    model = read_text_model(tiny("qwen3"))
    processor, counts = InputProcessor(model, IDENTITY, 2048), watched(model.tokenizer)
    for _ in range(2):
        processor.process(GenerationRequest([CHAT], caching=CacheControl(caches_whole_prompt=False)), CacheScope("a"))
    assert counts == [4, 4]


def test_a_purge_drops_its_tenants_entries_alone(tmp_path):
    async def tokenized_again_after_a_purge():
        gateway = Gateway(Settings(model=str(tiny("qwen3")), device="cpu", cache_dir=tmp_path))
        await gateway.start()
        try:
            [backend] = gateway.backends.values()
            processor = backend.input_processor
            for tenant in "ab":
                processor.process(GenerationRequest([CHAT]), CacheScope(tenant))
            await gateway.purge("a")
            counts = watched(processor.codec.tokenizer)
            processor.process(GenerationRequest([CHAT]), CacheScope("b"))
            assert counts == []
            processor.process(GenerationRequest([CHAT]), CacheScope("a"))
            assert counts == [4]
        finally:
            await gateway.close()

    asyncio.run(tokenized_again_after_a_purge())
