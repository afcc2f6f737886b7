"""Samples a step's tokens on the card, and finds their logprobs, so that no logits need to reach the host."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from preheat.devices.batch import SamplingStep, ScoredToken, TokenSet
from preheat.devices.cuda.context import Context, Tensor
from preheat.devices.cuda.kernels.sampling import RECORD, sample

_WORD_BYTES = 4
_MAX_BLOCK_TOKENS = 8192
_TOKENS_PER_WARP = 512


def launch_sampling(context: Context, logits: Tensor, steps: Sequence[SamplingStep], tokens: Tensor) -> list[Tensor]:
    """Samples from the first rows of the logits into `tokens`. Returns the tensors that `read_samples` needs."""
    rows = len(steps)
    width = logits.shape[1]
    block = min(next_power_of_2(width), _MAX_BLOCK_TOKENS)
    scratch = context.empty(rows, cdiv(width, block) * block)
    words = context.upload_words(_pack(steps))
    warps = max(block // _TOKENS_PER_WARP, 1)
    context.launch(sample, (rows,), logits, words, scratch, tokens, WIDTH=width, BLOCK=block, num_warps=warps)
    del scratch

    tokens = tokens[:rows]
    top_counts = [step.top_logprobs for step in steps if step.top_logprobs is not None]
    if not top_counts:
        return [tokens]
    vocabulary = steps[0].vocabulary  # The steps of one model agree on it.
    logprobs = torch.log_softmax(logits[:rows, :vocabulary], dim=1)
    chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])
    return [tokens, chosen, *logprobs.topk(min(max(top_counts), vocabulary))]


def read_samples(steps: Sequence[SamplingStep], arrays: list[Any]) -> list[int | ScoredToken]:
    """Returns each row's token, with its logprobs if its step asks for them, from the downloaded tensors."""
    samples: list[int | ScoredToken] = arrays[0].view(np.uint32).tolist()
    if len(arrays) > 1:
        chosen, top_logprobs, top_tokens = (values.tolist() for values in arrays[1:])
        for row, (step, token) in enumerate(zip(steps, samples, strict=True)):
            if step.top_logprobs is not None and isinstance(token, int):
                top = list(zip(top_tokens[row], top_logprobs[row], strict=True))
                samples[row] = ScoredToken(token, chosen[row][0], top[: step.top_logprobs])
    return samples


def _pack(steps: Sequence[SamplingStep]) -> bytearray:
    """Returns the kernel's words. A grammar's mask is computed here, while the card runs the layers."""
    words = bytearray(len(steps) * RECORD.size)

    def append(data: bytes) -> int:
        start = len(words) // _WORD_BYTES
        words.extend(data + bytes(-len(data) % _WORD_BYTES))
        return start

    for row, step in enumerate(steps):
        biases_at = append(array("i", step.bias).tobytes() + array("f", step.bias.values()).tobytes())
        allowed_at = 0 if step.allowed is None else append(_as_bits(step.allowed()))
        seen_at = 0 if step.seen is None else append(_as_bits(step.seen))
        integers = (step.vocabulary, step.top_k, len(step.bias), biases_at, allowed_at, seen_at)
        floats = (step.temperature, step.top_p, step.min_p, step.uniform, step.repetition_penalty)
        RECORD.pack_into(words, row * RECORD.size, *integers, *floats)
    return words


def _as_bits(tokens: TokenSet) -> bytes:
    return np.packbits(tokens, bitorder="little").tobytes()
