"""These are the native kernels of vLLM's CPU runner, in PyTorch. Each has the name by which the runner calls it.

`rows` gives the runner's row of each request in the batch, and `starts` the offset of each request's tokens.
"""

from itertools import pairwise

import torch

KERNELS = []


def kernel(function):
    KERNELS.append(function)
    return function


def _requests(rows, starts):
    """Yields each request's place in the batch, its row, and the slice of the batch's tokens that are its own."""
    for place, (row, span) in enumerate(zip(rows.tolist(), pairwise(starts.tolist()), strict=False)):
        yield place, row, slice(*span)


@kernel
def init_cpu_memory_env(numa_nodes):
    """Leaves memory wherever the system puts it."""


@kernel
def gather_block_table_cpu(table, gathered, rows, block_counts, padded_count):
    for place, row in enumerate(rows.tolist()):
        gathered[place, : block_counts[row]] = table[row, : block_counts[row]]


@kernel
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, is_enabled, padding_slot):
    slots.fill_(padding_slot)
    if is_enabled:
        for _, row, span in _requests(rows, starts):
            slots[span] = table[row, positions[span] // block_size] * block_size + positions[span] % block_size


@kernel
def prepare_prefill_inputs_cpu(input_ids, next_tokens, rows, starts, all_tokens, prompt_lengths, computed):
    for _, row, span in _requests(rows, starts):
        if computed[row] < prompt_lengths[row]:
            input_ids[span] = all_tokens[row, computed[row] : computed[row] + span.stop - span.start]


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for place, row, span in _requests(rows, starts):
        lengths[place] = computed[row] + span.stop - span.start
        positions[span] = computed[row] + torch.arange(span.stop - span.start)


@kernel
def combine_sampled_and_draft_tokens_cpu(input_ids, rows, last_sampled, starts, lengths, prompt_lengths, *drafts):
    """Feeds each decoding request its last token, and returns the positions whose logits are sampled."""
    for place, row, span in _requests(rows, starts):
        if lengths[place] > prompt_lengths[row]:
            input_ids[span.stop - 1] = last_sampled[row].item()
    return starts[1 : len(rows) + 1].long() - 1


@kernel
def post_update_cpu(rows, computed, last_sampled, token_counts, sampled, taken, rejected, starts, all_tokens, lengths):
    for place, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        if taken[place]:
            token = sampled[place, 0].item()
            last_sampled[row] = token
            all_tokens[row, lengths[row]] = token
            lengths[row] += 1
            if token_counts is not None:
                token_counts[row, token] += 1
        if starts is not None:
            computed[row] += starts[place + 1] - starts[place]


@kernel
def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, applies_temperature, *unused):
    tokens = logits.argmax(-1)
    for place, row in enumerate(rows.tolist()):
        if temperatures[row] > 0:
            generator = torch.Generator().manual_seed(hash((seeds[row].item(), positions[place].item())) % 2**63)
            scaled = logits[place].float() / (temperatures[row] if applies_temperature else 1)
            tokens[place] = torch.multinomial(scaled.softmax(-1), 1, generator=generator)
    return tokens


@kernel
def causal_conv1d_update_cpu_vec(inputs, states, weight, bias, activation, rows, *unused):
    window = torch.cat((states[rows].to(inputs.dtype), inputs[:, :, None]), -1)
    states[rows] = window[:, :, 1:].to(states.dtype)
    outputs = (window * weight).sum(-1) + (0 if bias is None else bias)
    return torch.nn.functional.silu(outputs) if activation else outputs
