"""This module says, for each family of speech models, what its encoder takes and how its decoder is prompted.

A new family is a subclass of `SpeechModel` and a row in `FAMILIES`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from preheat.backends.onnx.audio import log_mel_spectrogram
from preheat.backends.onnx.timestamps import Timestamps
from preheat.chat import Speech
from preheat.devices.base import Floats
from preheat.devices.batch import log_softmax
from preheat.errors import InvalidRequest, StartupError
from preheat.text.tokenizer import ChatTokenizer
from preheat.utils.hub import read_json


class SpeechModel(ABC):
    """A speech model holds an export's configuration, and does what differs between families outside the graphs."""

    window_seconds = 30
    """The encoder takes at most this much audio at once."""
    max_pause_seconds = 0.0
    """Utterances share a window if less than this lies between them. With 0, each is a window, and so a segment."""
    timestamps: Timestamps | None = None
    """A model that has these can time the segments within a window."""
    default_language = "en"
    """This is reported as the language if the request names none, and the model has detected none."""
    context: int
    """The decoder takes at most this many tokens of prompt and transcript together."""

    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        self._config = read_json(folder / "config.json")
        generation_overrides = read_json(folder / "generation_config.json", required=False)
        self._generation_config: Mapping[str, Any] = self._config | generation_overrides
        self._preprocessor_config = read_json(folder / "preprocessor_config.json", required=False)
        self._tokenizer = tokenizer
        self.sample_rate: int = self._preprocessor_config.get("sampling_rate", 16000)
        self.start_token: int = self._generation_config["decoder_start_token_id"]
        self.hidden_size: int = self._config.get("d_model") or self._config["hidden_size"]
        self.suppressed_tokens: list[int] = self._generation_config.get("suppress_tokens") or []
        """These tokens are never generated."""
        self.suppressed_first_tokens: list[int] = self._generation_config.get("begin_suppress_tokens") or []
        """A transcript never starts with one of these tokens."""

    @abstractmethod
    def features(self, samples: Floats) -> Floats:
        """Returns the encoder's input for one window of audio, without a batch dimension."""

    @abstractmethod
    def check_request(self, speech: Speech) -> None:
        """Raises `InvalidRequest` if the request asks for something that the model cannot do."""

    @abstractmethod
    def prompt(self, speech: Speech, language: str) -> list[int]:
        """Returns the decoder's prompt for one window."""

    def detect_language(self, first_logits: Floats) -> str:
        """Returns the code of a window's language. `first_logits` are those that follow the start token alone."""
        return self.default_language

    def no_speech_probability(self, first_logits: Floats) -> float:
        """Returns the model's own estimate that a window holds no speech."""
        return 0.0

    def max_new_tokens(self, num_samples: int) -> int:
        """Returns the most tokens to generate for a window of this length."""
        return self.context

    def detokenize(self, tokens: list[int]) -> str:
        """Returns the text of one segment."""
        return self._tokenizer.decode(tokens).strip()


class Whisper(SpeechModel):
    """Whisper takes a spectrogram of a padded window, and is told the language and the task by special tokens."""

    # A window costs the same however short it is, but a long pause in one invites made-up words.
    max_pause_seconds = 2.5

    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        super().__init__(folder, tokenizer)
        self.context = self._config["max_target_positions"]
        tokens_by_spelling = self._generation_config.get("lang_to_id", {})
        self._language_tokens = {spelling[2:-2]: token for spelling, token in tokens_by_spelling.items()}
        """This maps a code such as "de" to the token <|de|>. It is empty for a model that knows only English."""
        if self._language_tokens:
            self.default_language = "und"  # ISO 639-2's code for an undetermined language
        # Checkpoints spell this token in either way.
        self._no_speech_token = tokenizer.token_id("<|nospeech|>") or tokenizer.token_id("<|nocaptions|>")
        # The timestamps follow this token in the model's vocabulary, though older tokenizers do not list them.
        no_timestamps = tokenizer.token_id("<|notimestamps|>")
        if no_timestamps and no_timestamps + 1 < self._config["vocab_size"]:
            self.timestamps = Timestamps(no_timestamps + 1, self._special_token("endoftext"))

    def features(self, samples: Floats) -> Floats:
        return log_mel_spectrogram(
            samples,
            padded_length=self.window_seconds * self.sample_rate,
            sample_rate=self.sample_rate,
            num_bands=self._config["num_mel_bins"],
            fft_size=self._preprocessor_config.get("n_fft", 400),
            hop_length=self._preprocessor_config.get("hop_length", 160),
        )

    def check_request(self, speech: Speech) -> None:
        languages = sorted(self._language_tokens) or ["en"]
        if speech.language and speech.language not in languages:
            message = f"This model does not know the language {speech.language[:40]!r}. It has: {', '.join(languages)}."
            raise InvalidRequest(message, code="unsupported_language", param="language")

    def prompt(self, speech: Speech, language: str) -> list[int]:
        tokens = []
        if speech.hint:
            # The hint poses as the previous window's text. With its marker, it may fill half of the context.
            max_hint_tokens = self.context // 2 - 1
            tokens.append(self._special_token("startofprev"))
            tokens.extend(self._tokenizer.encode(f" {speech.hint}")[-max_hint_tokens:])
        tokens.append(self.start_token)
        if self._language_tokens:
            tokens.append(self._language_tokens[language])
            tokens.append(self._special_token("transcribe"))
        if not (speech.wants_times and self.timestamps):
            tokens.append(self._special_token("notimestamps"))
        return tokens

    def detect_language(self, first_logits: Floats) -> str:
        tokens = self._language_tokens
        return max(tokens, key=lambda language: first_logits[tokens[language]], default=self.default_language)

    def no_speech_probability(self, first_logits: Floats) -> float:
        if self._no_speech_token is None:
            return 0.0
        return float(np.exp(log_softmax(first_logits)[self._no_speech_token]))

    def detokenize(self, tokens: list[int]) -> str:
        """Leaves out timestamps too. They are not marked as special tokens, but their ids are above the end token's."""
        return super().detokenize([token for token in tokens if token < self._special_token("endoftext")])

    def _special_token(self, name: str) -> int:
        token = self._tokenizer.token_id(f"<|{name}|>")
        if token is None:
            raise InvalidRequest(f"This model's tokenizer has no <|{name}|>.")
        return token


class Moonshine(SpeechModel):
    """Moonshine takes the samples themselves, without padding, and its prompt is only the start token."""

    _MAX_TOKENS_PER_SECOND = 13  # no language is spoken this fast, so the limit only ends a decoder that loops
    _SPARE_TOKENS = 4
    _VARIANCE_EPSILON = 1e-7

    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        super().__init__(folder, tokenizer)
        self.context = self._config["max_position_embeddings"]

    def features(self, samples: Floats) -> Floats:
        if not self._preprocessor_config.get("do_normalize"):
            return samples
        normalized: Floats = (samples - samples.mean()) / (samples.var() + self._VARIANCE_EPSILON) ** 0.5
        return normalized

    def check_request(self, speech: Speech) -> None:
        """Accepts every request, since its language and its prompt are only hints.

        The model takes no prompt, and knows one language, which its files do not name.
        """

    def prompt(self, speech: Speech, language: str) -> list[int]:
        return [self.start_token]

    def max_new_tokens(self, num_samples: int) -> int:
        return self._MAX_TOKENS_PER_SECOND * num_samples // self.sample_rate + self._SPARE_TOKENS


FAMILIES: dict[str, type[SpeechModel]] = {"whisper": Whisper, "moonshine": Moonshine}


def read_speech_model(folder: Path, tokenizer: ChatTokenizer) -> SpeechModel:
    """Returns the speech model of the family that the folder's config.json names."""
    model_type = str(read_json(folder / "config.json").get("model_type"))
    if model_type not in FAMILIES:
        raise StartupError(f"Of encoder-decoder models, preheat serves {' and '.join(FAMILIES)}; this is {model_type}.")
    try:
        return FAMILIES[model_type](folder, tokenizer)
    except KeyError as error:
        raise StartupError(f"config.json has no {error.args[0]}.") from None
