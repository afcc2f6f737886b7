"""Each family of speech models: what its encoder takes, and how its decoder is prompted."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from preheat.backends.onnx.audio import log_mel
from preheat.chat import Speech
from preheat.devices.base import Floats
from preheat.errors import InvalidRequest, StartupError
from preheat.text.tokenizer import ChatTokenizer
from preheat.utils.hub import read_json


class SpeechModel(ABC):
    seconds = 30
    """Of one window."""
    context: int

    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        self._config = read_json(folder / "config.json")
        self._generation: Mapping[str, Any] = self._config | read_json(
            folder / "generation_config.json", required=False
        )
        self._features = read_json(folder / "preprocessor_config.json", required=False)
        self._tokenizer = tokenizer
        self.rate: int = self._features.get("sampling_rate", 16000)
        self.start: int = self._generation["decoder_start_token_id"]
        self.width: int = self._config.get("d_model") or self._config["hidden_size"]
        self.banned: list[int] = self._generation.get("suppress_tokens") or []
        self.banned_first: list[int] = self._generation.get("begin_suppress_tokens") or []

    @abstractmethod
    def features(self, samples: Floats) -> Floats: ...

    @abstractmethod
    def check(self, speech: Speech) -> None:
        """Refuse what the model cannot do."""

    @abstractmethod
    def prompt(self, speech: Speech, first_logits: Floats) -> list[int]:
        """`first_logits` follow the start token alone."""

    def most_tokens(self, samples: int) -> int:
        return self.context

    def text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens).strip()


class Whisper(SpeechModel):
    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        super().__init__(folder, tokenizer)
        self.context = self._config["max_target_positions"]
        self._languages = {mark[2:-2]: token for mark, token in self._generation.get("lang_to_id", {}).items()}

    def features(self, samples: Floats) -> Floats:
        own = self._features
        sizes = self._config["num_mel_bins"], own.get("n_fft", 400), own.get("hop_length", 160)
        return log_mel(samples, self.seconds * self.rate, self.rate, *sizes)

    def check(self, speech: Speech) -> None:
        _check_language(speech, list(self._languages) or ["en"])

    def prompt(self, speech: Speech, first_logits: Floats) -> list[int]:
        tokens = [self.start]
        if speech.hint:
            tokens = [
                self._mark("startofprev"),
                *self._tokenizer.encode(f" {speech.hint}")[1 - self.context // 2 :],
                *tokens,
            ]
        if self._languages:
            heard = max(self._languages.values(), key=first_logits.__getitem__)
            tokens += [self._languages.get(speech.language or "", heard), self._mark("transcribe")]
        return [*tokens, self._mark("notimestamps")]

    def text(self, tokens: list[int]) -> str:
        """Timestamps come after the end token, and are not marked as special."""
        return super().text([token for token in tokens if token < self._mark("endoftext")])

    def _mark(self, name: str) -> int:
        if (token := self._tokenizer.token_id(f"<|{name}|>")) is None:
            raise InvalidRequest(f"This model's tokenizer has no <|{name}|>.")
        return token


class Moonshine(SpeechModel):
    _MOST_A_SECOND = 13  # tokens; a bound against loops that no language's speech reaches

    def __init__(self, folder: Path, tokenizer: ChatTokenizer) -> None:
        super().__init__(folder, tokenizer)
        self.context = self._config["max_position_embeddings"]

    def features(self, samples: Floats) -> Floats:
        return (
            (samples - samples.mean()) / (samples.var() + 1e-7) ** 0.5
            if self._features.get("do_normalize")
            else samples
        )

    def check(self, speech: Speech) -> None:
        """It knows one language, which its files do not name, and takes no prompt. Both are only hints."""

    def prompt(self, speech: Speech, first_logits: Floats) -> list[int]:
        return [self.start]

    def most_tokens(self, samples: int) -> int:
        return self._MOST_A_SECOND * samples // self.rate + 4


FAMILIES: dict[str, type[SpeechModel]] = {"whisper": Whisper, "moonshine": Moonshine}


def read_listener(folder: Path, tokenizer: ChatTokenizer) -> SpeechModel:
    if (kind := str(read_json(folder / "config.json").get("model_type"))) not in FAMILIES:
        raise StartupError(f"Of encoder-decoder models, preheat serves {' and '.join(FAMILIES)}; this is {kind}.")
    try:
        return FAMILIES[kind](folder, tokenizer)
    except KeyError as error:
        raise StartupError(f"config.json has no {error.args[0]}.") from None


def _check_language(speech: Speech, known: list[str]) -> None:
    if speech.language and speech.language not in known:
        message = f"This model does not know the language {speech.language[:40]!r}. It has: {', '.join(sorted(known))}."
        raise InvalidRequest(message, code="unsupported_language", param="language")
