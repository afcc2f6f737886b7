"""An engine that tests step by hand, with replies that follow a script and keep their logits."""

from contextlib import contextmanager
from functools import cache

import numpy as np

from preheat.backends.embedded.allocation import state_kind
from preheat.backends.embedded.engine import Engine, Progress
from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.runner import Runner
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.sequence import EngineSequence
from preheat.backends.embedded.weights import ModelWeights
from preheat.cache import CostModel, PrefixCache, SnapshotFolder
from preheat.cache.context import CacheContext
from preheat.cache.tiers.disk import DiskTier
from preheat.cache.tiers.ram import RamTier
from preheat.frontend.engine_request import SequenceFinished
from preheat.frontend.prompt_scores import PromptScores
from preheat.frontend.text_model import read_text_model
from preheat.identity import CacheScope, ModelIdentity, derive_namespace
from tests.support.models import tiny

IDENTITY = ModelIdentity(b"weights", 1, "f16", range(2), "")


@cache
def load_model(family, device):
    """Returns a family's tiny model on a device. Each is loaded only once."""
    weights = ModelWeights(tiny(family))
    model = describe_model(weights.config)
    model.load(weights, device)
    return model


class ScriptedReply:
    """Stands in for a `SequenceDecoder`. It gives the tokens of its script in turn, whatever the logits are."""

    sampling_step = None
    following_sampling_step = None

    def __init__(self, script):
        self.script = list(script)
        self.logits = []
        self.ending = None
        self.last_event = None

    def advance(self, logits, prefilled):
        self.logits.append(logits.copy())
        if len(self.logits) == len(self.script):
            self.ending = SequenceFinished("length", len(self.script))
        return self.script[len(self.logits) - 1]

    def emit(self, event):
        self.last_event = event


class CountingRunner(Runner):
    """Counts the tokens that go through the model's layers."""

    computed_tokens = 0

    def submit(self, batch):
        self.computed_tokens += len(batch.tokens)
        return super().submit(batch)


class EngineRig:
    """A real engine for a tiny model, with no thread or server around it."""

    def __init__(
        self, family, device, pages=64, max_batch_tokens=256, max_sequences=64, cache=None, states=128, window_pages=256
    ):
        model = load_model(family, device)
        spec = model.cache_spec
        self.store = device.store(spec, pages, states if spec.state_layers else 0, window_pages if spec.windows else 0)
        self.cache = cache or PrefixCache(CacheContext())
        self.runner = CountingRunner(model, device, self.store)
        self.pool = self.cache.add_pool(self.store, spec.page_bytes(), spec.row_layout, state_kind(self.store, spec, 2))
        self.scheduler = Scheduler(self.cache, self.pool, max_batch_tokens, max_sequences)
        self.engine = Engine(self.runner, self.scheduler, Outbox())

    def submit(self, prompt, script=(0,), tenant="a", scores=None):
        """Queues a prompt whose reply will be the tokens of `script`."""
        namespace = derive_namespace(IDENTITY, CacheScope(tenant))
        sequence = EngineSequence(prompt, namespace, ScriptedReply(script), scores=scores)
        self.scheduler.add(sequence)
        return sequence

    def run(self):
        """Steps until the engine is idle, and checks that no page or block is still leased."""
        for _ in range(1_000_000):
            if self.engine.step() == Progress.IDLE:
                assert self.cache.pages().in_use == 0
                assert not (self.pool.state_pool and self.pool.state_pool.blocks.in_use.total())
                return
        raise AssertionError("the engine makes no progress")

    def answer(self, prompt, script=(0,), tenant="a"):
        """Submits a prompt, and returns its sequence once the engine is idle."""
        sequence = self.submit(prompt, script, tenant)
        self.run()
        return sequence


@contextmanager
def rig_with_disk(family, device, folder, ram=0, **options):
    """Yields an engine with a disk tier in `folder`, and with a RAM tier if `ram` gives it any bytes.

    Whatever the tiers have is loaded, however the speeds of a tiny model and of the disk compare.
    """
    context = CacheContext()
    tiers = [RamTier(context, ram)] if ram else []
    tiers.append(DiskTier(context, 1 << 30, SnapshotFolder(folder), 1 << 30, {IDENTITY.tag}))
    cache = PrefixCache(context, tiers)
    rig = EngineRig(family, device, cache=cache, **options)
    rig.pool.cost_model = CostModel(fixed_noise=60)
    try:
        yield rig
    finally:
        cache.close()


class Reference:
    """The logits that transformers computed in float32 for one sequence of tokens. Their spread is about 1."""

    def __init__(self, family):
        self.family = family
        data = np.load(tiny(family) / "reference.npz")
        self.tokens = data["tokens"].tolist()
        self.logits = dict(zip(data["positions"].tolist(), data["logits"], strict=True))

    def submit(self, rig, prompt, reply=1, tenant="a"):
        """Queues the reference's first `prompt` tokens, with the next `reply` tokens as the script."""
        return rig.submit(self.tokens[:prompt], [*self.tokens, 0][prompt : prompt + reply], tenant)

    def check(self, *sequences):
        """Asserts that the sequences are complete and saw these logits. The tolerance is for our float16 KV."""
        for sequence in sequences:
            assert len(sequence.decoder.logits) == len(sequence.decoder.script)
            for position, logits in enumerate(sequence.decoder.logits, sequence.prompt_length - 1):
                np.testing.assert_allclose(logits, self.logits[position], atol=0.02, rtol=0)

    def scores(self):
        """Returns empty scores for all the reference's tokens, with three alternatives each."""
        return PromptScores(self.tokens, 3, read_text_model(tiny(self.family)))

    def check_scores(self, scores):
        """Asserts that the scores are complete, and are those of these logits."""
        entries = scores.logprobs
        self.check_logprobs([each.logprob for each in entries], [[top.logprob for top in each.top] for each in entries])

    def check_logprobs(self, token_logprobs, top_logprobs):
        """Asserts that each token has the logprob of these logits, and their top three as alternatives."""
        assert len(token_logprobs) == len(self.tokens)
        for position, token in enumerate(self.tokens[1:]):
            if position in self.logits:
                expected = self.logits[position] - np.logaddexp.reduce(self.logits[position])
                np.testing.assert_allclose(token_logprobs[position + 1], expected[token], atol=0.02)
                np.testing.assert_allclose(top_logprobs[position + 1][:3], np.sort(expected)[:-4:-1], atol=0.02)

    def check_from_lower_tiers(self, device, folder):
        """Asserts that a prefix gives these logits when it comes from RAM, and from the disk after a restart."""
        with rig_with_disk(self.family, device, folder, ram=1 << 24, pages=10, states=2, window_pages=8) as rig:
            self.submit(rig, 100)
            rig.run()
            rig.answer([7] * 150)  # This takes the whole device.
            from_ram = self.submit(rig, 127)
            rig.run()
        with rig_with_disk(self.family, device, folder) as rig:
            from_disk = self.submit(rig, 140)
            rig.run()
        self.check(from_ram, from_disk)
        assert (from_ram.prefilled.usage.hits["ram"], from_disk.prefilled.usage.hits["disk"]) == (100, 127)
