"""This module transcribes audio with an encoder-decoder export, and caches the audio's cross-attention KV."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from blake3 import blake3

from preheat.backends.base import Capabilities, GeneratingBackend
from preheat.backends.onnx.audio import read_audio
from preheat.backends.onnx.files import Export
from preheat.backends.onnx.graph import Array, DecodeSession, open_session, row_layout, runtime_errors
from preheat.backends.onnx.runner import DEVICE, KIND, OnnxRunner
from preheat.backends.onnx.speech_models import read_speech_model
from preheat.backends.onnx.timestamps import TimedText, Timestamps
from preheat.backends.onnx.transcript import Transcript
from preheat.backends.onnx.voice_activity import find_windows
from preheat.cache import Cache, EncoderConnector, Retention, WriteContext, WriteOptions
from preheat.chat import GenerationRequest, Sampling, Speech
from preheat.devices.base import Floats
from preheat.devices.batch import log_softmax
from preheat.errors import InvalidRequest, StartupError
from preheat.events import (
    ChatEvent,
    ChoiceEnded,
    Explanation,
    Finished,
    PromptUsage,
    Segment,
    Started,
    TextDelta,
    TimedTranscript,
)
from preheat.frontend.sampling import Sampler
from preheat.frontend.text_model import read_text_model
from preheat.identity import CacheScope, ModelIdentity, derive_namespace
from preheat.kv_layout import CROSS_ATTENTION, PAGE_SIZE, RowLayout

_MAX_RUNNING_PER_TENANT = 2
_MIN_DETECTION_SECONDS = 3  # a shorter window says too little of its language, and keeps that of the one before
_MIN_RESUMED_SECONDS = 1
_MAX_SEGMENT_SECONDS = 10  # for a model that cannot time its own, and whose segments are therefore its windows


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
        """Transcribes the speech in the audio window by window, and then yields the whole text at once."""
        speech_model = self._speech_model
        [speech] = request.prompts
        assert isinstance(speech, Speech)
        speech_model.check_request(speech)
        retention = Retention(not request.caching.in_memory, request.caching.max_age)
        purge_token = self.cache.prefixes.purge_token(scope.tenant)
        write_context = WriteContext(derive_namespace(self.identity, scope), WriteOptions(retention), purge_token)

        transcript = Transcript()
        async with self._runner.admit(scope.tenant):
            samples = await asyncio.to_thread(read_audio, speech.data, speech_model.sample_rate)
            windows = deque(await self._find_windows(samples, slice(0, len(samples)), speech))
            while windows:
                window = windows.popleft()
                encoded = await self._encode_window(samples[window], write_context)
                if unheard := await self._transcribe_window(transcript, window, encoded, speech, request.sampling):
                    windows.extendleft(reversed(await self._find_windows(samples, unheard, speech)))
            if speech.wants_times and speech_model.timestamps:
                await asyncio.to_thread(transcript.trim_pauses, samples, speech_model.sample_rate)

        computed_frames = transcript.frames - transcript.cached_frames_by_tier.total()
        written_frames = computed_frames if self.cache.prefixes.has_lower_tiers else 0
        input_tokens = transcript.frames + transcript.prompt_tokens
        usage = PromptUsage(input_tokens, transcript.cached_frames_by_tier, written_frames)
        language = transcript.main_language or speech.language or speech_model.default_language
        timed = TimedTranscript(language, len(samples) / speech_model.sample_rate, transcript.segments)
        yield Started(usage, {"first_seen": computed_frames, "recomputed": transcript.prompt_tokens}, (), 1)
        yield TextDelta(0, transcript.text)
        yield ChoiceEnded(0, "stop")
        yield Finished(usage, transcript.completion_tokens, 0, timed)

    async def close(self) -> None:
        await self._runner.close()

    async def _find_windows(self, samples: Floats, part: slice, speech: Speech) -> list[slice]:
        """Returns the windows of speech in one part of the recording."""
        model = self._speech_model
        needs_short_windows = speech.wants_times and not model.timestamps
        window_seconds = _MAX_SEGMENT_SECONDS if needs_short_windows else model.window_seconds
        windows = await asyncio.to_thread(
            find_windows, samples[part], model.sample_rate, window_seconds, model.max_pause_seconds
        )
        return [slice(part.start + window.start, part.start + window.stop) for window in windows]

    async def _transcribe_window(
        self, transcript: Transcript, window: slice, encoded: EncodedWindow, speech: Speech, sampling: Sampling
    ) -> slice | None:
        """Adds a window to the transcript. Returns the rest of the window, if the model stopped well before its end.

        When it times its segments, Whisper leaves a last one that may be incomplete to the next window.
        """
        model = self._speech_model
        num_samples = window.stop - window.start
        start, seconds = window.start / model.sample_rate, num_samples / model.sample_rate
        language = transcript.last_language
        if language is None or seconds >= _MIN_DETECTION_SECONDS:
            language = speech.language or model.detect_language(encoded.first_logits)
        prompt = model.prompt(speech, language)
        timestamps = model.timestamps if speech.wants_times else None
        tokens, logprobs = await self._decode_window(encoded, prompt, num_samples, sampling, timestamps)

        transcript.last_language = language
        transcript.samples_by_language[language] += num_samples
        if encoded.tier:
            transcript.cached_frames_by_tier[encoded.tier] += encoded.num_frames
        transcript.frames += encoded.num_frames
        transcript.prompt_tokens += len(prompt)
        transcript.completion_tokens += len(tokens)

        heard_seconds = 0.0
        for timed in timestamps.segments(tokens, seconds) if timestamps else [TimedText(slice(None), 0, seconds)]:
            if text := model.detokenize(tokens[timed.positions]):
                heard_seconds = timed.end
                segment = Segment(
                    start=start + timed.start,
                    end=start + timed.end,
                    text=text,
                    tokens=[token for token in tokens[timed.positions] if token not in self._text_model.end_tokens],
                    mean_logprob=fmean(logprobs[timed.positions]),
                    window_start=start,
                    no_speech_probability=model.no_speech_probability(encoded.first_logits),
                )
                transcript.segments.append(segment)
        if min(heard_seconds, seconds - heard_seconds) < _MIN_RESUMED_SECONDS:
            return None
        return slice(window.start + round(heard_seconds * model.sample_rate), window.stop)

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
        self,
        encoded: EncodedWindow,
        prompt: list[int],
        num_samples: int,
        sampling: Sampling,
        timestamps: Timestamps | None,
    ) -> tuple[list[int], list[float]]:
        """Returns one window's tokens and their logprobs. Decoding is greedy unless the request sets a temperature."""
        speech_model = self._speech_model
        session = DecodeSession(self._graph, encoded.encoder_outputs, encoded.cross_kv)
        sampler = Sampler(replace(sampling, top_k=0), Sampling(temperature=0), (), len(encoded.first_logits))
        max_tokens = min(speech_model.max_new_tokens(num_samples), speech_model.context - len(prompt))
        tokens: list[int] = []
        logprobs: list[float] = []
        next_input = prompt
        while len(tokens) < max_tokens:
            logits = await self._runner.compute(session.feed, next_input)
            logits[speech_model.suppressed_tokens] = -np.inf
            if not tokens:
                logits[speech_model.suppressed_first_tokens] = -np.inf
            if timestamps:
                timestamps.constrain(logits, tokens, num_samples / speech_model.sample_rate)
            token = sampler.choose(logits)
            logprobs.append(float(log_softmax(logits)[token]))
            sampler.accept(token)
            tokens.append(token)
            if token in self._text_model.end_tokens:
                break
            next_input = [token]
        return tokens, logprobs
