"""Measures a model's perplexity on English text, with 16-bit weights and with each value of --quantize.

The text is Python's language reference, as this Python ships it in `pydoc_data`, unless --text names a file. It is cut
into windows that are spread evenly over it, and every token but a window's first is scored.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import get_args

import numpy as np

from benchmarks.devices import DEVICES
from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.weights import ModelWeights
from preheat.config.settings import QuantizeChoice
from preheat.devices import open_device
from preheat.devices.base import AnyDevice, Floats
from preheat.devices.batch import Batch, SequenceChunk
from preheat.frontend.text_model import TEXT_FILES, read_text_model
from preheat.kv_layout import pages_for
from preheat.utils.hub import find_model

CHOICES = get_args(QuantizeChoice)


class ScoredBatch(Batch):
    """A batch that gives the logits after each of its tokens, and not only after each chunk's last."""

    @property
    def logit_rows(self) -> list[int]:
        return list(range(len(self.tokens)))


def python_reference() -> str:
    """Returns the reference's paragraphs of prose, each once and on one line. Its topics overlap, and have code."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (" ".join(paragraph.split()) for paragraph in paragraphs if paragraph[:1].isalpha() and "." in paragraph)
    return "\n\n".join(dict.fromkeys(prose))


def log_probabilities(model: Model, device: AnyDevice, window: list[int]) -> Floats:
    """Returns the log probability of each of the window's tokens but the first."""
    pages = pages_for(len(window))
    store = device.store(model.cache_spec, pages, 1, pages + 1)
    page_table, window_table = range(pages), range(1, pages + 1)
    inputs, targets = window[:-1], window[1:]
    # A GPU has room for the logits of only as many rows as a batch has sequences.
    chunk_tokens = device.max_batch_tokens if device.name == "cpu" else device.max_sequences
    parts = []
    for start in range(0, len(inputs), chunk_tokens):
        rows = slice(start, start + chunk_tokens)
        chunk = SequenceChunk(inputs[rows], start, page_table, wants_logits=True, window_table=window_table)
        step = store.begin_step(ScoredBatch([chunk]))
        [logits] = device.download(model.logits(model.forward(model.embed(step), step)))
        logits = logits - logits.max(axis=1, keepdims=True)
        parts.append(logits[np.arange(len(logits)), targets[rows]] - np.log(np.exp(logits).sum(axis=1)))
    return np.concatenate(parts)


def measure(folder: Path, quantize: QuantizeChoice | None, device: AnyDevice, windows: list[list[int]]) -> Floats:
    """Loads the model, and returns the log probabilities of all the scored tokens."""
    weights = ModelWeights(folder, quantize)
    model = describe_model(weights.config)
    model.load(weights, device)
    return np.concatenate([log_probabilities(model, device, window) for window in windows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--quantize", nargs="*", choices=CHOICES, default=CHOICES)
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    arguments = parser.parse_args()

    folder = find_model(arguments.model, [*TEXT_FILES, "model*"])
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else python_reference()
    tokens = read_text_model(folder).tokenizer.encode_raw(text)
    stride = len(tokens) // arguments.windows
    if stride < arguments.window_tokens:
        raise SystemExit(f"The text has only {len(tokens)} tokens. Ask for fewer windows, or shorter ones.")
    windows = [tokens[index * stride :][: arguments.window_tokens] for index in range(arguments.windows)]

    device = open_device(arguments.device)
    baseline = measure(folder, None, device, windows)
    print(f"{arguments.model} on {device.name}, {len(baseline)} tokens")
    print(f"16 bits: perplexity {np.exp(-baseline.mean()):.3f}", flush=True)
    for quantize in arguments.quantize:
        device.release_unused_memory()
        quantized = measure(folder, quantize, device, windows)
        losses = baseline - quantized
        print(
            f"{quantize:>7}: perplexity {np.exp(-quantized.mean()):.3f}, {np.expm1(losses.mean()):+.2%} "
            f"with a standard error of {losses.std() / np.sqrt(len(losses)):.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
