"""An encoder-decoder export that transcribes. The same audio's cross-attention KV is computed once for a tenant."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from blake3 import blake3

from preheat.backends.base import Capabilities, GeneratingBackend
from preheat.backends.onnx.audio import read_audio, windows
from preheat.backends.onnx.files import Export
from preheat.backends.onnx.graph import Array, DecodeSession, layout_of, open_session, runtime_errors
from preheat.backends.onnx.runner import DEVICE, KIND, OnnxRunner
from preheat.backends.onnx.speech_models import read_listener
from preheat.cache import Cache, EncoderConnector, Retention, WriteContext, WriteOptions
from preheat.chat import GenerationRequest, Sampling, Speech
from preheat.devices.base import Floats
from preheat.errors import InvalidRequest, StartupError
from preheat.events import ChatEvent, ChoiceEnded, Explanation, Finished, PromptUsage, Started, TextDelta
from preheat.frontend.sampling import Sampler
from preheat.frontend.text_model import read_text_model
from preheat.identity import CacheScope, ModelIdentity, derive_namespace
from preheat.kv_layout import CROSS_ATTENTION, PAGE_SIZE

_MAX_RUNNING_PER_TENANT = 2


@dataclass
class _Heard:
    """One window, through the encoder or from the cache."""

    cross: list[Array]
    encoded: Mapping[str, Array]
    first_logits: Floats
    tier: str | None

    @property
    def frames(self) -> int:
        return int(self.cross[0].shape[2])


class SpeechBackend(GeneratingBackend):
    kind = KIND
    device = DEVICE
    capabilities = Capabilities(tasks=("transcription",))
    identity: ModelIdentity

    def __init__(self, export: Export) -> None:
        assert export.encoder
        self._text = read_text_model(export.folder, 2**32)
        self._listener = read_listener(export.folder, self._text.tokenizer)
        self._runner = OnnxRunner(export, max_running_per_tenant=_MAX_RUNNING_PER_TENANT)
        self._graph = self._runner.graph
        self.identity = self._runner.identity
        if not self._graph.cross or "use_cache_branch" not in self._graph.inputs:
            raise StartupError(f"{export.decoder.name} is not a merged decoder with cross-attention.")
        self._graph.continues = False
        self._encoder = open_session(export.encoder)
        self._encoder_runs = 0

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        self._connector = EncoderConnector(
            cache.prefixes, lambda frames: layout_of(self._graph.cross, CROSS_ATTENTION, frames / PAGE_SIZE)
        )

    @property
    def unavailable_reason(self) -> str | None:
        return self._runner.unavailable_reason

    @property
    def summary(self) -> str:
        return "an ONNX export for speech, on /v1/audio/transcriptions"

    @property
    def details(self) -> Mapping[str, object]:
        return {"encoder_runs": self._encoder_runs}

    async def explain(self, request: GenerationRequest, scope: CacheScope, may_block: bool) -> Explanation:
        raise InvalidRequest("A speech model hits only on the very same audio, so there is nothing to explain.")

    async def generate(
        self, request: GenerationRequest, scope: CacheScope, may_block: bool
    ) -> AsyncGenerator[ChatEvent, None]:
        listener = self._listener
        [speech] = request.prompts
        assert isinstance(speech, Speech)
        listener.check(speech)
        retention = Retention(not request.caching.in_memory, request.caching.max_age)
        purge_token = self.cache.prefixes.purge_token(scope.tenant)
        write_context = WriteContext(derive_namespace(self.identity, scope), WriteOptions(retention), purge_token)
        texts, hits, frames, prompted, generated = [], Counter[str](), 0, 0, 0
        async with self._runner.admit(scope.tenant):
            samples = await asyncio.to_thread(read_audio, speech.data, listener.rate)
            for window in windows(samples, listener.rate, listener.seconds):
                heard = await self._hear(window, write_context)
                prompt = listener.prompt(speech, heard.first_logits)
                tokens = await self._transcribe(heard, prompt, listener.most_tokens(len(window)), request.sampling)
                texts.append(listener.text(tokens))
                hits.update({heard.tier: heard.frames} if heard.tier else {})
                frames, prompted, generated = frames + heard.frames, prompted + len(prompt), generated + len(tokens)
        missed = frames - hits.total()
        usage = PromptUsage(frames + prompted, hits, missed if self.cache.prefixes.has_lower_tiers else 0)
        yield Started(usage, {"first_seen": missed, "recomputed": prompted}, (), 1)
        yield TextDelta(0, " ".join(filter(None, texts)))
        yield ChoiceEnded(0, "stop")
        yield Finished(usage, generated, 0)

    async def close(self) -> None:
        await self._runner.close()

    async def _hear(self, samples: Floats, write_context: WriteContext) -> _Heard:
        features = await asyncio.to_thread(self._listener.features, samples)
        digest = blake3(features.tobytes()).digest()
        await self.cache.discover(write_context.namespace, EncoderConnector.label_start(digest))
        # The look-up is in the same turn as the encoder, so of requests that come together only the first runs that.
        return await self._runner.compute(self._encode, np.ascontiguousarray(features[None]), digest, write_context)

    def _encode(self, features: Floats, digest: bytes, write_context: WriteContext) -> _Heard:
        graph, mask = self._graph, np.ones((1, features.shape[-1]), np.int64)
        found = self._connector.fetch(write_context.namespace, digest)
        if found:
            frames, tier = found.size, found.tier
            cross = [
                own.shaped(data[: frames * own.token_bytes])
                for own, data in zip(graph.cross, found.planes, strict=True)
            ]
            states = np.zeros((1, frames, self._listener.width), graph.cross[0].dtype)  # only its shape is still read
        else:
            self._encoder_runs += 1
            inputs = {
                own.name: mask if own.name == "attention_mask" else features for own in self._encoder.get_inputs()
            }
            with runtime_errors():
                cross, tier, states = [], None, self._encoder.run(["last_hidden_state"], inputs)[0]
        encoded = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        run = DecodeSession(graph, encoded, cross)
        first_logits = run.feed([self._listener.start])
        self._connector.store(
            write_context, digest, run.cross[0].shape[2], [own.reshape(-1).view(np.uint8) for own in run.cross]
        )
        return _Heard(run.cross, encoded, first_logits, tier)

    async def _transcribe(self, heard: _Heard, prompt: list[int], most: int, asked: Sampling) -> list[int]:
        listener, run, tokens = (
            self._listener,
            DecodeSession(self._graph, heard.encoded, heard.cross),
            list[int](),
        )
        sampler = Sampler(replace(asked, top_k=0), Sampling(temperature=0), (), len(heard.first_logits))
        while len(tokens) < min(most, listener.context - len(prompt)):
            logits = await self._runner.compute(run.feed, tokens[-1:] or prompt)
            logits[listener.banned + ([] if tokens else listener.banned_first)] = -np.inf
            sampler.accept(token := sampler.choose(logits))
            tokens.append(token)
            if token in self._text.end_tokens:
                break
        return tokens
