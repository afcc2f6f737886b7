"""An engine that tests step by hand, with replies that follow a script and keep their logits."""

from functools import cache

import numpy as np

from preheat.backends.embedded.engine import Engine
from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.sequence import EngineSequence
from preheat.backends.embedded.startup import add_pool
from preheat.backends.embedded.weights import ModelWeights
from preheat.cache import PrefixCache
from preheat.cache.context import CacheContext
from preheat.frontend.engine_request import SequenceFinished
from preheat.identity import CacheScope, ModelIdentity, derive_namespace
from tests.support.models import tiny

IDENTITY = ModelIdentity(b"weights", 1, "f16", range(2), "")


@cache
def load(family, device):
    checkpoint = ModelWeights(tiny(family))
    model = describe_model(checkpoint.config)
    model.load(checkpoint, device)
    return model


class ScriptedReply:
    draw = None

    def __init__(self, script):
        self.script = list(script)
        self.logits = []
        self.ending = None
        self.sent = None

    def advance(self, logits, prefilled):
        self.logits.append(logits.copy())
        if len(self.logits) == len(self.script):
            self.ending = SequenceFinished("length", len(self.script))
        return self.script[len(self.logits) - 1]

    def emit(self, event):
        self.sent = event


class CountingModel:
    """Counts the tokens that go through a real model's layers."""

    def __init__(self, model):
        self.logits = model.logits
        self.rows = 0
        self._model = model

    def forward(self, spans, *rest):
        self.rows += sum(len(span.tokens) for span in spans)
        return self._model.forward(spans, *rest)


class Rig:
    def __init__(self, family, device, pages=64, max_rows=256, max_sequences=64, cache=None, states_bytes=1 << 20):
        model = load(family, device)
        self.store = store = device.store(model.shape, pages)
        self.cache = cache or PrefixCache(CacheContext())
        self.model = CountingModel(model)
        pool = add_pool(self.cache, store, model.shape, model.shape.page_elements * 2, states_bytes)
        self.scheduler = Scheduler(self.cache, pool, store, max_rows, max_sequences)
        self.engine = Engine(self.model, store, self.scheduler, Outbox())

    def submit(self, prompt, script=(0,), tenant="a"):
        sequence = EngineSequence(prompt, derive_namespace(IDENTITY, CacheScope(tenant)), ScriptedReply(script))
        self.scheduler.add(sequence)
        return sequence

    def run(self):
        for _ in range(1_000_000):
            if not self.engine.step():
                assert self.cache.pages().in_use == 0
                return
        raise AssertionError("the engine makes no progress")

    def answer(self, prompt, script=(0,), tenant="a"):
        sequence = self.submit(prompt, script, tenant)
        self.run()
        return sequence


class Reference:
    """transformers' logits, float32 throughout, with a spread of about 1. We round KV to float16."""

    def __init__(self, family):
        data = np.load(tiny(family) / "reference.npz")
        self.tokens = data["tokens"].tolist()
        self.logits = dict(zip(data["positions"].tolist(), data["logits"], strict=True))

    def submit(self, rig, prompt, reply=1, tenant="a"):
        """A prompt of so many of the reference's tokens, and a reply of the next ones."""
        return rig.submit(self.tokens[:prompt], [*self.tokens, 0][prompt : prompt + reply], tenant)

    def check(self, *sequences):
        for sequence in sequences:
            assert len(sequence.reply.logits) == len(sequence.reply.script)
            for position, logits in enumerate(sequence.reply.logits, sequence.prompt_length - 1):
                np.testing.assert_allclose(logits, self.logits[position], atol=0.02, rtol=0)
