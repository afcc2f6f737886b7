"""Estimates, from the headers of a checkpoint's files, how much of a device's memory its text model will take."""

from collections.abc import Mapping
from math import prod
from typing import Any

from preheat.backends.embedded.weights.files import FLOAT_DTYPES, StoredTensor, TensorFiles
from preheat.backends.embedded.weights.quantizer import Role, choose_scheme
from preheat.config.settings import QuantizeChoice
from preheat.devices.base import AnyDevice

_OTHER_MODELS = {"visual", "vision_tower", "embed_vision", "audio_tower", "embed_audio", "multi_modal_projector", "mtp"}
"""A tensor with one of these in its name belongs to an encoder of images or sound, or to a head for speculation."""
_VOCABULARY_MODULES = {"embed_tokens", "embed_tokens_per_layer", "lm_head"}
_SCALES_AND_ZEROS = ("_scale", "_scale_inv", "_zero_point", "_g_idx", "_shape", ".scales", ".qzeros", ".g_idx")


def text_tensors(files: TensorFiles, config: Mapping[str, Any]) -> list[StoredTensor]:
    """Returns the tensors that the text model loads. A head that is tied to the embedding is taken for a copy of it."""
    tensors = [tensor for tensor in files.tensors.values() if _OTHER_MODELS.isdisjoint(tensor.name.split("."))]
    is_tied = config.get("tie_word_embeddings") or (config.get("text_config") or {}).get("tie_word_embeddings")
    if is_tied and any(tensor.name.endswith("embed_tokens.weight") for tensor in tensors):
        return [tensor for tensor in tensors if not tensor.name.endswith("lm_head.weight")]
    return tensors


def device_bytes(tensor: StoredTensor, device: AnyDevice, quantize: QuantizeChoice | None, packed_bits: int) -> int:
    """Returns what one tensor will take on the device. A word of packed codes has `packed_bits` for each weight."""
    elements = prod(tensor.shape)
    if tensor.name.endswith(_SCALES_AND_ZEROS):
        if not device.keeps_weights_packed:
            return 0
        # A device has up to two bytes for each zero point, where a file may have half of one.
        return 4 * tensor.byte_count if tensor.name.endswith(("_zero_point", ".qzeros")) else tensor.byte_count
    if tensor.dtype not in FLOAT_DTYPES:
        if device.keeps_weights_packed:
            return tensor.byte_count
        return device.weight_bytes * (elements * 32 // packed_bits if tensor.dtype == "I32" else elements)
    if quantize and device.keeps_weights_packed and len(tensor.shape) > 1:
        # The few small matrices that stay as they are do not matter here.
        role: Role = "layer" if _VOCABULARY_MODULES.isdisjoint(tensor.name.split(".")) else "vocabulary"
        if scheme := choose_scheme(quantize, role, tensor.shape[-1]):
            return round(elements * scheme.bytes_per_weight)
    return device.weight_bytes * elements
