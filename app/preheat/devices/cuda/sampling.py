"""Samples a step's tokens on the card, and finds their logprobs, so that no logits need to reach the host."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from preheat.devices.base import MAX_BIASES
from preheat.devices.batch import SamplingStep, ScoredToken, TokenSet
from preheat.devices.cuda.context import Context, Tensor
from preheat.devices.cuda.kernels.sampling import RECORD, sample

_WORD_BYTES = 4
_MAX_BLOCK_TOKENS = 8192
_TOKENS_PER_WARP = 512


class CudaSampler:
    """Samples for one model. The steps go to the card apart from the launch, which a graph can therefore replay."""

    def __init__(self, context: Context, tokens: Tensor) -> None:
        """Each launch writes its rows' tokens to the start of `tokens`."""
        self._context = context
        self._tokens = tokens
        self._words: Tensor = None

    def upload(self, steps: Sequence[SamplingStep], rows: int) -> None:
        """Sets the steps of the next launch, whose logits have so many rows, padding included."""
        if self._words is None:
            set_words = cdiv(steps[0].vocabulary, _WORD_BYTES * 8)  # The steps of one model agree on the vocabulary.
            words_per_row = RECORD.size // _WORD_BYTES + 2 * MAX_BIASES + 2 * set_words
            self._words = self._context.zeros(len(self._tokens) * words_per_row, dtype=torch.int32)
        self._context.upload_words(_pack(steps, rows), self._words)

    def launch(self, logits: Tensor) -> None:
        rows, width = logits.shape
        block = min(next_power_of_2(width), _MAX_BLOCK_TOKENS)
        scratch = self._context.empty(rows, cdiv(width, block) * block)
        arguments = (logits, self._words, scratch, self._tokens)
        warps = max(block // _TOKENS_PER_WARP, 1)
        self._context.launch(sample, (rows,), *arguments, WIDTH=width, BLOCK=block, num_warps=warps)

    def score(self, logits: Tensor, steps: Sequence[SamplingStep]) -> list[Tensor]:
        """Returns the tokens that were sampled from these logits, their logprobs, and the top logprobs and tokens."""
        tokens = self._tokens[: len(steps)]
        top_count = max(step.top_logprobs or 0 for step in steps)
        return [tokens, *find_logprobs(logits[: len(steps), : steps[0].vocabulary], tokens, top_count)]


def find_logprobs(logits: Tensor, tokens: Tensor, top_count: int) -> list[Tensor]:
    """Returns a column with the logprob of each row's token, and then each row's top logprobs and their tokens."""
    logprobs = torch.log_softmax(logits, dim=1)
    chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])
    return [chosen, *logprobs.topk(min(top_count, logits.shape[1]))]


def read_samples(steps: Sequence[SamplingStep], arrays: list[Any]) -> list[int | ScoredToken]:
    """Returns each row's token, with its logprobs if its step asks for them, from the downloaded tokens or `score`."""
    samples: list[int | ScoredToken] = arrays[0].view(np.uint32).tolist()
    if len(arrays) > 1:
        chosen, top_logprobs, top_tokens = (values.tolist() for values in arrays[1:])
        for row, (step, token) in enumerate(zip(steps, samples, strict=True)):
            if step.top_logprobs is not None and isinstance(token, int):
                top = list(zip(top_tokens[row], top_logprobs[row], strict=True))
                samples[row] = ScoredToken(token, chosen[row][0], top[: step.top_logprobs])
    return samples


def _pack(steps: Sequence[SamplingStep], rows: int) -> bytearray:
    """Returns the kernel's words. A row of padding has a record of zeros, and so no token to choose from."""
    words = bytearray(rows * RECORD.size)

    def append(data: bytes) -> int:
        start = len(words) // _WORD_BYTES
        words.extend(data + bytes(-len(data) % _WORD_BYTES))
        return start

    for row, step in enumerate(steps):
        biases = len(step.bias)
        biases_at = append(struct.pack(f"{biases}i{biases}f", *step.bias, *step.bias.values())) if biases else 0
        allowed_at = 0 if step.allowed is None else append(_as_bits(step.allowed()[: step.vocabulary]))
        seen_at = 0 if step.seen is None else append(_as_bits(step.seen))
        integers = (step.vocabulary, step.top_k, biases, biases_at, allowed_at, seen_at)
        floats = (step.temperature, step.top_p, step.min_p, step.uniform, step.repetition_penalty)
        RECORD.pack_into(words, row * RECORD.size, *integers, *floats)
    return words


def _as_bits(tokens: TokenSet) -> bytes:
    return np.packbits(tokens, bitorder="little").tobytes()
