"""Compares GPU devices with the CPU device on a checkpoint's first layers, at sizes that reach the large tiles.

It runs a long prompt, and then sequences that branch from it, in steps of every kind. It compares each step's logits,
and at the end every token's KV and every sequence's state, which show an error in any row of an earlier layer.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.bare_model import LAYERS_HELP, BareModel, open_weights
from benchmarks.devices import DEVICES
from preheat.devices import open_device
from preheat.devices.base import AnyStore
from preheat.devices.batch import Batch
from preheat.kv_layout import PAGE_SIZE, pages_for

Results = dict[str, NDArray[np.floating]]
"""Each array has rows that are compared one by one. Its key says what they are."""

_MAX_ERROR = 0.01
_MAX_ERROR_WITH_EXPERTS = 0.15  # Rounding can send a few rows to another expert, so only a median is held to 1%.
_SEQUENCES = 20
# Each step has so many new tokens of the first sequences. None has more rows than the smallest device's batch.
_STEPS = {
    "a turn of 230 tokens": [230],
    "a turn of 33 tokens": [33],
    "a mixed batch": [1, 130, 1, 67, 5, 1],
    f"{_SEQUENCES} streams": [1] * _SEQUENCES,
    "8 streams": [1] * 8,
    "3 streams": [1] * 3,
    "1 stream": [1],
}


class Trial:
    """The same seeded steps on one device."""

    def __init__(self, model: str, layers: int | None, device_name: str, prompt_pages: int) -> None:
        self._device = open_device(device_name)
        self._prompt_tokens = prompt_pages * PAGE_SIZE
        own_pages = [
            pages_for(sum(step[sequence] for step in _STEPS.values() if sequence < len(step)))
            for sequence in range(_SEQUENCES)
        ]
        pages = np.random.default_rng(0).permutation(prompt_pages + sum(own_pages))
        prompt, *own = np.split(pages, np.cumsum([prompt_pages, *own_pages[:-1]]))
        self._page_tables = [[*prompt.tolist(), *table.tolist()] for table in own]
        self._bare = BareModel.load(open_weights(model, layers), self._device, len(pages), _SEQUENCES)

    def run(self) -> Results:
        store, spec = self._bare.runner.store, self._bare.model.cache_spec
        self._random = np.random.default_rng(0)
        self._lengths = [0] * _SEQUENCES
        if spec.state_layers:
            store.zero_state(0)
        while remaining := self._prompt_tokens - self._lengths[0]:
            results = {"logits of the prompt": self._step([min(remaining, self._device.max_batch_tokens)])}
        self._lengths = [self._prompt_tokens] * _SEQUENCES
        if spec.state_layers:
            for sequence in range(1, _SEQUENCES):
                store.copy_state(0, sequence)
        results |= {f"logits of {name}": self._step(counts) for name, counts in _STEPS.items()}

        widths = {
            page: min(length - index * PAGE_SIZE, PAGE_SIZE)
            for table, length in zip(self._page_tables, self._lengths, strict=True)
            for index, page in enumerate(table)
        }
        results["KV of each token"] = _kv_rows(store, widths, spec.row_layout.token_bytes)
        if spec.state_layers:
            states = [store.read_state(sequence, 0, spec.state_bytes)() for sequence in range(_SEQUENCES)]
            results["state of each layer"] = (
                np.stack(states).view(np.float32).reshape(_SEQUENCES * len(spec.state_layers), -1)
            )
        return results

    def _step(self, token_counts: list[int]) -> NDArray[np.float32]:
        """Gives each of the first sequences so many random tokens, and returns their logits."""
        chunks = []
        for sequence, count in enumerate(token_counts):
            tokens = (self._random.random(count) * self._bare.model.vocabulary).astype(int).tolist()
            chunks.append(self._bare.chunk(tokens, self._lengths[sequence], self._page_tables[sequence], sequence))
            self._lengths[sequence] += count
        return np.array(self._bare.runner.run(Batch(chunks)).results)


def _kv_rows(store: AnyStore, widths: dict[int, int], token_bytes: int) -> NDArray[np.float16]:
    pages = [store.read_pages([page], [width])()[0] for page, width in widths.items()]
    return np.concatenate([page.reshape(-1, token_bytes) for page in pages]).view(np.float16)


def agree(results: Results, reference: Results, max_error: float) -> bool:
    """Prints the rows' relative errors, and says whether they are all within bounds. NaN never is."""
    all_agree = True
    for name, expected in reference.items():
        difference = results[name].astype(np.float32) - expected
        errors = np.linalg.norm(difference, axis=1) / np.linalg.norm(expected.astype(np.float32), axis=1)
        is_close = bool(errors.max() < max_error and (len(errors) == 1 or np.median(errors) < _MAX_ERROR))
        figures = f"median {np.median(errors):.1e}, worst {errors.max():.1e} in row {errors.argmax()} of {len(errors)}"
        print(f"  {name:32}{figures}{'' if is_close else '  DIFFERS'}", flush=True)
        all_agree &= is_close
    return all_agree


def _reference(arguments: argparse.Namespace) -> Results:
    """Returns the CPU device's results, from their file if they have been kept."""
    if arguments.reference and arguments.reference.exists():
        return dict(np.load(arguments.reference))
    started = time.monotonic()
    reference = Trial(arguments.model, arguments.layers, "cpu", pages_for(arguments.prompt)).run()
    print(f"The CPU device took {time.monotonic() - started:.0f} s.", flush=True)
    if arguments.reference:
        unfinished = arguments.reference.with_suffix(".part.npz")
        np.savez(unfinished, **reference)
        unfinished.replace(arguments.reference)
    return reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", nargs="*", choices=DEVICES, default=[], help="with none, only the CPU's is run")
    parser.add_argument("--layers", type=int, help=LAYERS_HELP)
    parser.add_argument("--prompt", type=int, default=2304, help="tokens in the prompt, rounded up to whole pages")
    parser.add_argument("--reference", type=Path, help="keeps the CPU's results for this model, layers and prompt")
    arguments = parser.parse_args()

    config = open_weights(arguments.model).config
    has_experts = "num_experts_per_tok" in config.get("text_config", config)
    reference = _reference(arguments)
    failed = set()
    for device in arguments.device:
        trial = Trial(arguments.model, arguments.layers, device, pages_for(arguments.prompt))
        for title in ("first run", "second run, which may replay the first's launches"):
            print(f"{device}, {title}:", flush=True)
            if not agree(trial.run(), reference, _MAX_ERROR_WITH_EXPERTS if has_experts else _MAX_ERROR):
                failed.add(device)
    if failed:
        raise SystemExit(f"The results differ from the CPU device's on {' and '.join(sorted(failed))}.")


if __name__ == "__main__":
    main()
