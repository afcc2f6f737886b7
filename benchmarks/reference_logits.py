"""Writes transformers' float32 logits for a seeded random prompt, for `benchmarks.check_logits`.

It needs PyTorch and transformers, and not preheat: run it in an environment of its own.
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", help="a .npz file")
    parser.add_argument("--tokens", type=int, default=8256)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    count = arguments.tokens
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=count)
    # The gaps between these make chunks of every kind: short and long prefills, a warm request's 64, and decodes.
    positions = [2, 9, 40, count // 2, count - 69, *range(count - 5, count)]
    with torch.no_grad():
        logits = model(torch.tensor(tokens[None], device=device)).logits[0, positions]
        for dtype in (torch.float16, torch.bfloat16):
            # The model is loaded again, since casting it would round RoPE's frequencies too.
            model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
            rounded = model(torch.tensor(tokens[None], device=device)).logits[0, positions].float()
            error = ((rounded - logits).norm(dim=1) / logits.norm(dim=1)).max()
            print(f"In {dtype}, transformers' own relative error is up to {error:.1e}.")
    np.savez(arguments.output, tokens=tokens, positions=positions, logits=logits.cpu().numpy())


if __name__ == "__main__":
    main()
