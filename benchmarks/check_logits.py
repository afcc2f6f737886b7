"""Compares a full-size model's logits with those that `benchmarks.reference_logits` wrote. It fails beyond 1%."""

import argparse

import numpy as np

from benchmarks.bare_model import BareModel, open_weights
from benchmarks.devices import DEVICES
from preheat.devices import open_device
from preheat.devices.batch import Batch
from preheat.kv_layout import pages_for

MAX_RELATIVE_ERROR = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("reference")
    parser.add_argument("--device", choices=DEVICES, required=True)
    arguments = parser.parse_args()

    reference = np.load(arguments.reference)
    tokens = reference["tokens"].tolist()
    device = open_device(arguments.device)
    bare = BareModel.load(open_weights(arguments.model), device, pages_for(len(tokens)), sequences=1)
    page_table = np.random.default_rng(0).permutation(bare.runner.store.pages).tolist()

    computed = 0
    errors = []
    for position, expected in zip(reference["positions"], reference["logits"], strict=True):
        for start in range(computed, position + 1, device.max_batch_tokens):
            computed = min(start + device.max_batch_tokens, position + 1)
            chunk = bare.chunk(tokens[start:computed], start, page_table)
            [logits] = bare.runner.run(Batch([chunk])).results
        errors.append(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
        agrees = logits.argmax() == expected.argmax()
        print(f"position {position:6}: relative error {errors[-1]:.1e}, same top token: {agrees}")
    # The test is written this way round so that NaN fails it.
    if not np.max(errors) < MAX_RELATIVE_ERROR:
        raise SystemExit(f"The logits differ on {device.name}.")


if __name__ == "__main__":
    main()
