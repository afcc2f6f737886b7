"""Estimates, from the headers of a checkpoint's files, how much of a device's memory its text model will take."""

from collections.abc import Mapping
from math import prod
from typing import Any

from preheat.backends.embedded.weights.files import FLOAT_DTYPES, StoredTensor, TensorFiles
from preheat.backends.embedded.weights.quantization_config import Quantization
from preheat.backends.embedded.weights.quantizer import Recipe, Role, Scheme
from preheat.devices.base import AnyDevice

_OTHER_MODELS = {"visual", "vision_tower", "embed_vision", "audio_tower", "embed_audio", "multi_modal_projector", "mtp"}
"""A tensor with one of these in its name belongs to an encoder of images or sound, or to a head for speculation."""
_VOCABULARY_MODULES = {"embed_tokens", "embed_tokens_per_layer", "lm_head"}
"""These are the only large matrices that --quantize does not treat as layers."""
_SCALE_BYTES = 2  # These are the float16 scales of --quantize.
_ZERO_POINT_BYTES = 2  # This is the most that a device takes for one.
_SCALES_AND_ZEROS = ("_scale", "_scale_inv", "_zero_point", "_g_idx", "_shape", ".scales", ".qzeros", ".g_idx")


def text_tensors(files: TensorFiles, config: Mapping[str, Any]) -> list[StoredTensor]:
    """Returns the tensors that the text model loads. A head that is tied to the embedding is taken for a copy of it."""
    tensors = [tensor for tensor in files.tensors.values() if _OTHER_MODELS.isdisjoint(tensor.name.split("."))]
    is_tied = config.get("tie_word_embeddings") or (config.get("text_config") or {}).get("tie_word_embeddings")
    if is_tied and any(tensor.name.endswith("embed_tokens.weight") for tensor in tensors):
        return [tensor for tensor in tensors if not tensor.name.endswith("lm_head.weight")]
    return tensors


def device_bytes(
    tensor: StoredTensor, device: AnyDevice, quantization: Quantization | None, recipe: Recipe | None
) -> int:
    """Returns what one tensor will take on the device."""
    if quantization and (tensor.dtype not in FLOAT_DTYPES or tensor.name.endswith(_SCALES_AND_ZEROS)):
        return _quantized_bytes(tensor, device, quantization)
    elements = prod(tensor.shape)
    if recipe and device.keeps_weights_packed and len(tensor.shape) > 1:
        role: Role = "layer" if _VOCABULARY_MODULES.isdisjoint(tensor.name.split(".")) else "vocabulary"
        if scheme := recipe.scheme(tensor, role):
            return _scheme_bytes(scheme, elements)
    return device.weight_bytes * elements


def _scheme_bytes(scheme: Scheme, weights: int) -> int:
    """Returns what so many weights will take on the device once --quantize has packed them."""
    groups = weights // scheme.group_size
    if scheme.format == "int4":
        return weights // 2 + groups * (_SCALE_BYTES + _ZERO_POINT_BYTES)
    return weights + groups * _SCALE_BYTES


def _quantized_bytes(tensor: StoredTensor, device: AnyDevice, quantization: Quantization) -> int:
    """Returns what a tensor of a quantized layer's codes, scales or zero points will take on the device."""
    if not device.keeps_weights_packed:
        if tensor.name.endswith(_SCALES_AND_ZEROS):
            return 0
        weights_per_element = 32 // quantization.packed_bits if tensor.dtype == "I32" else 1
        return device.weight_bytes * weights_per_element * prod(tensor.shape)
    if tensor.name.endswith(("_zero_point", ".qzeros")):
        return _ZERO_POINT_BYTES * tensor.byte_count * 8 // quantization.packed_bits
    if tensor.name.endswith(("_scale", "_scale_inv")):
        # A device has a copy of a block's scale for each of the block's outputs.
        return tensor.byte_count * max((outputs for outputs, _ in quantization.blocks), default=1)
    return tensor.byte_count
