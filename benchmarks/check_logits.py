"""Compares a full-size model's logits with those that `benchmarks.reference_logits` wrote. Fails beyond 1%."""

import argparse

import numpy as np

from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices import open_device
from preheat.devices.base import SequenceChunk
from preheat.kv_layout import pages_for
from preheat.utils.hub import find_model

TOLERANCE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("reference")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    arguments = parser.parse_args()

    reference = np.load(arguments.reference)
    tokens = reference["tokens"].tolist()
    checkpoint = ModelWeights(find_model(arguments.model, ["config.json", "model*"]))
    device, model = open_device(arguments.device), describe_model(checkpoint.config)
    model.load(checkpoint, device)
    store = device.store(model.shape, pages_for(len(tokens)))
    pages = np.random.default_rng(0).permutation(store.pages).tolist()

    computed, errors = 0, []
    for position, expected in zip(reference["positions"], reference["logits"], strict=True):
        for start in range(computed, position + 1, device.max_rows):
            computed = min(start + device.max_rows, position + 1)
            output = model.forward([SequenceChunk(tokens[start:computed], start, pages, True)], store)
        errors.append(np.linalg.norm(output.results[0] - expected) / np.linalg.norm(expected))
        agrees = output.results[0].argmax() == expected.argmax()
        print(f"position {position:6}: relative error {errors[-1]:.1e}, same top token: {agrees}")
    if not np.max(errors) < TOLERANCE:
        raise SystemExit(f"The logits differ on {device.name}.")


if __name__ == "__main__":
    main()
