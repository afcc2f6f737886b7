"""This module transcribes audio with an encoder-decoder export, and caches the audio's cross-attention KV."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from blake3 import blake3

from preheat.backends.base import Capabilities, GeneratingBackend
from preheat.backends.onnx.audio import read_audio, split_into_windows
from preheat.backends.onnx.files import Export
from preheat.backends.onnx.graph import Array, DecodeSession, open_session, row_layout, runtime_errors
from preheat.backends.onnx.runner import DEVICE, KIND, OnnxRunner
from preheat.backends.onnx.speech_models import read_speech_model
from preheat.cache import Cache, EncoderConnector, Retention, WriteContext, WriteOptions
from preheat.chat import GenerationRequest, Sampling, Speech
from preheat.devices.base import Floats
from preheat.errors import InvalidRequest, StartupError
from preheat.events import ChatEvent, ChoiceEnded, Explanation, Finished, PromptUsage, Started, TextDelta
from preheat.frontend.sampling import Sampler
from preheat.frontend.text_model import read_text_model
from preheat.identity import CacheScope, ModelIdentity, derive_namespace
from preheat.kv_layout import CROSS_ATTENTION, PAGE_SIZE, RowLayout

_MAX_RUNNING_PER_TENANT = 2


@dataclass
class EncodedWindow:
    """This is what the decoder needs of one window of audio, whether the encoder computed it or the cache had it."""

    cross_kv: list[Array]
    encoder_outputs: Mapping[str, Array]
    first_logits: Floats
    """These logits follow the start token alone. Whisper detects the language from them."""
    tier: str | None
    """The cross-attention KV came from this tier. It is None if the encoder had to run."""

    @property
    def num_frames(self) -> int:
        """Gives the length of the encoder's output. Each frame counts as one prompt token in the usage."""
        return int(self.cross_kv[0].shape[2])


class SpeechBackend(GeneratingBackend):
    """This backend runs the encoder once for a tenant's audio, however often and with whatever prompt it is sent."""

    kind = KIND
    device = DEVICE
    capabilities = Capabilities(tasks=("transcription",))
    identity: ModelIdentity

    def __init__(self, export: Export) -> None:
        assert export.encoder
        self._text_model = read_text_model(export.folder)
        self._speech_model = read_speech_model(export.folder, self._text_model.tokenizer)
        self._runner = OnnxRunner(export, max_running_per_tenant=_MAX_RUNNING_PER_TENANT)
        self._graph = self._runner.graph
        self.identity = self._runner.identity
        if not self._graph.cross_attention or "use_cache_branch" not in self._graph.inputs:
            raise StartupError(f"{export.decoder.name} is not a merged decoder with cross-attention.")
        self._graph.supports_chunked_prefill = False
        self._encoder = open_session(export.encoder)
        self._encoder_runs = 0

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        self._connector = EncoderConnector(cache.prefixes, self._cross_kv_layout)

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
        """Transcribes the audio window by window, and then yields the whole text at once."""
        speech_model = self._speech_model
        [speech] = request.prompts
        assert isinstance(speech, Speech)
        speech_model.check_request(speech)
        retention = Retention(not request.caching.in_memory, request.caching.max_age)
        purge_token = self.cache.prefixes.purge_token(scope.tenant)
        write_context = WriteContext(derive_namespace(self.identity, scope), WriteOptions(retention), purge_token)

        texts = []
        cached_frames_by_tier: Counter[str] = Counter()
        total_frames = 0
        prompt_tokens = 0
        completion_tokens = 0
        async with self._runner.admit(scope.tenant):
            samples = await asyncio.to_thread(read_audio, speech.data, speech_model.sample_rate)
            for window in split_into_windows(samples, speech_model.sample_rate, speech_model.window_seconds):
                encoded = await self._encode_window(window, write_context)
                prompt = speech_model.prompt(speech, encoded.first_logits)
                max_tokens = speech_model.max_new_tokens(len(window))
                tokens = await self._decode_window(encoded, prompt, max_tokens, request.sampling)
                texts.append(speech_model.detokenize(tokens))
                if encoded.tier:
                    cached_frames_by_tier[encoded.tier] += encoded.num_frames
                total_frames += encoded.num_frames
                prompt_tokens += len(prompt)
                completion_tokens += len(tokens)

        computed_frames = total_frames - cached_frames_by_tier.total()
        written_frames = computed_frames if self.cache.prefixes.has_lower_tiers else 0
        usage = PromptUsage(total_frames + prompt_tokens, cached_frames_by_tier, written_frames)
        yield Started(usage, {"first_seen": computed_frames, "recomputed": prompt_tokens}, (), 1)
        yield TextDelta(0, " ".join(text for text in texts if text))
        yield ChoiceEnded(0, "stop")
        yield Finished(usage, completion_tokens, 0)

    async def close(self) -> None:
        await self._runner.close()

    def _cross_kv_layout(self, num_frames: int) -> RowLayout:
        """Returns the layout that spreads a window's cross-attention KV over the rows of one page."""
        return row_layout(self._graph.cross_attention, CROSS_ATTENTION, num_frames / PAGE_SIZE)

    async def _encode_window(self, samples: Floats, write_context: WriteContext) -> EncodedWindow:
        """Returns the window's cross-attention KV, which is cached under a hash of the encoder's input."""
        features = await asyncio.to_thread(self._speech_model.features, samples)
        digest = blake3(features.tobytes()).digest()
        await self.cache.discover(write_context.namespace, EncoderConnector.label_start(digest))
        batch = np.ascontiguousarray(features[None])
        return await self._runner.compute(self._load_or_encode, batch, digest, write_context)

    def _load_or_encode(self, features: Floats, digest: bytes, write_context: WriteContext) -> EncodedWindow:
        """Loads the cross-attention KV from the cache or else computes it, and stores it in the tiers that lack it.

        All of this is one step of the runner, so if several requests bring the same audio, only the first encodes it.
        """
        tensors = self._graph.cross_attention
        attention_mask = np.ones((1, features.shape[-1]), np.int64)
        loaded = self._connector.fetch(write_context.namespace, digest)
        cross_kv: list[Array] = []
        if loaded:
            for tensor, padded_bytes in zip(tensors, loaded.planes, strict=True):
                cross_kv.append(tensor.from_bytes(padded_bytes[: loaded.size * tensor.token_bytes]))
            # A decoder that is given its cross-attention KV reads only the shape of the hidden states.
            hidden_states = np.zeros((1, loaded.size, self._speech_model.hidden_size), tensors[0].dtype)
        else:
            hidden_states = self._run_encoder(features, attention_mask)

        encoder_outputs = {"encoder_hidden_states": hidden_states, "encoder_attention_mask": attention_mask}
        session = DecodeSession(self._graph, encoder_outputs, cross_kv)
        first_logits = session.feed([self._speech_model.start_token])  # after a miss, this computes the KV
        encoded = EncodedWindow(session.cross_kv, encoder_outputs, first_logits, loaded.tier if loaded else None)
        planes = [array.reshape(-1).view(np.uint8) for array in encoded.cross_kv]
        self._connector.store(write_context, digest, encoded.num_frames, planes)
        return encoded

    def _run_encoder(self, features: Floats, attention_mask: Array) -> Array:
        """Returns the encoder's hidden states. Each family has its own name for the input that takes the features."""
        self._encoder_runs += 1
        names = [graph_input.name for graph_input in self._encoder.get_inputs()]
        inputs = {name: attention_mask if name == "attention_mask" else features for name in names}
        with runtime_errors():
            hidden_states: Array = self._encoder.run(["last_hidden_state"], inputs)[0]
        return hidden_states

    async def _decode_window(
        self, encoded: EncodedWindow, prompt: list[int], max_tokens: int, sampling: Sampling
    ) -> list[int]:
        """Generates the tokens of one window's transcript. Decoding is greedy unless the request sets a temperature."""
        speech_model = self._speech_model
        session = DecodeSession(self._graph, encoded.encoder_outputs, encoded.cross_kv)
        sampler = Sampler(replace(sampling, top_k=0), Sampling(temperature=0), (), len(encoded.first_logits))
        max_tokens = min(max_tokens, speech_model.context - len(prompt))
        tokens: list[int] = []
        next_input = prompt
        while len(tokens) < max_tokens:
            logits = await self._runner.compute(session.feed, next_input)
            logits[speech_model.suppressed_tokens] = -np.inf
            if not tokens:
                logits[speech_model.suppressed_first_tokens] = -np.inf
            token = sampler.choose(logits)
            sampler.accept(token)
            tokens.append(token)
            if token in self._text_model.end_tokens:
                break
            next_input = [token]
        return tokens
