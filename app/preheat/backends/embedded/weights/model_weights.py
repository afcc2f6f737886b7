"""Gives a model family its checkpoint's configuration and weights, in whichever format they are stored."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

from preheat.backends.embedded.weights import quantizer
from preheat.backends.embedded.weights.awq import read_awq
from preheat.backends.embedded.weights.compressed_tensors import read_compressed_tensors
from preheat.backends.embedded.weights.files import FLOAT_DTYPES, TensorFiles, weight_files
from preheat.backends.embedded.weights.footprint import device_bytes, text_tensors
from preheat.backends.embedded.weights.gptq import read_gptq
from preheat.backends.embedded.weights.progress import Progress
from preheat.backends.embedded.weights.quantization_config import read_quantization
from preheat.backends.embedded.weights.quantizer import Recipe, Role
from preheat.backends.embedded.weights.unpacking import QuantizedLayer, StoredMatrix
from preheat.backends.fingerprint import FileHashes
from preheat.config.settings import QuantizeChoice
from preheat.devices.base import AnyDevice, MatrixWeights, Weights
from preheat.devices.quantized import GROUP_ALIGNMENT
from preheat.errors import StartupError
from preheat.utils.hub import read_json

logger = logging.getLogger(__name__)

_QUANTIZED_SUFFIXES = ("_packed", "_scale", "_scale_inv")
"""A weight is quantized if the checkpoint has a tensor of its name with one of these added."""


class ModelWeights:
    """The checkpoint in one model's folder. A tensor is read only when it is asked for, and is not kept."""

    def __init__(self, folder: Path, quantize: QuantizeChoice | None = None) -> None:
        """With `quantize`, the matrices of a 16-bit checkpoint are quantized as they are read."""
        self.folder = folder
        self.quantize = quantize
        paths = weight_files(folder)
        self._hashes = FileHashes([folder / "config.json", *paths])
        self.config: Mapping[str, Any] = read_json(folder / "config.json")
        self.quantization = read_quantization(self.config, quantize)
        """This says how the checkpoint itself is quantized, if it is."""
        self._files = TensorFiles(folder, paths)
        self._text_tensors = text_tensors(self._files, self.config)
        self._progress: Progress | None = None
        self._unquantized_widths: set[int] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def device_bytes(self, device: AnyDevice, quantize: QuantizeChoice | None) -> int:
        """Returns about how much of the device's memory the text model would take, with this value of --quantize."""
        recipe = self._recipe(quantize)
        return sum(device_bytes(tensor, device, self.quantization, recipe) for tensor in self._text_tensors)

    def begin_loading(self, model_name: str) -> None:
        """Starts to log the progress of the reads that follow, and to take the fingerprint beside them."""
        self._progress = Progress(model_name, sum(tensor.byte_count for tensor in self._text_tensors))
        self._hashes.start()

    def tensor(self, name: str, *shape: int) -> Weights:
        """Returns a tensor, or stops start-up if it is missing, or has another shape or an unsupported type."""
        weights = self._files.find(name, FLOAT_DTYPES, shape).read()
        self._note_loaded(name)
        return weights

    def has_matrix(self, name: str) -> bool:
        """Says whether the checkpoint has a linear layer or embedding of this name, in any format."""
        return any(f"{name}.{tensor}" in self for tensor in ("weight", "weight_packed", "qweight"))

    def matrix(self, name: str, outputs: int, inputs: int, role: Role) -> StoredMatrix:
        """Returns the weights of the linear layer or embedding of this name, packed if they are quantized."""
        if f"{name}.qweight" not in self:
            return self._read_weight(f"{name}.weight", (outputs, inputs), role)
        layer = self._quantized_layer(name, (outputs, inputs), "awq", "gptq", "gptq_v2")
        matrix = read_awq(layer) if layer.quantization.packing == "awq" else read_gptq(layer)
        self._note_loaded(*(f"{name}.{tensor}" for tensor in ("qweight", "scales", "qzeros", "g_idx")))
        return matrix

    def fused_experts(self, name: str, count: int, outputs: int, inputs: int) -> MatrixWeights | None:
        """Returns the [count * outputs, inputs] weights of experts that share one tensor, or None if there is none."""
        if name not in self and f"{name}_packed" not in self:
            return None
        weights, input_order = self._read_weight(name, (count, outputs, inputs), "layer")
        if input_order is not None:
            raise StartupError(f"{name} has fused experts with activation ordering, which is not implemented.")
        return weights

    def fingerprint(self) -> bytes:
        """Hashes the bytes of the configuration and the weights, and what --quantize does. Call it after loading them.

        It stops start-up if a file has changed since it was opened, as the hash would then name other weights.
        """
        hasher = blake3(b"".join(self._hashes.result()), derive_key_context="preheat checkpoint v1")
        if self.quantize:
            hasher.update(f"quantized at load to {self.quantize}, method {quantizer.METHOD_VERSION}".encode())
        return hasher.digest()

    def _read_weight(self, name: str, shape: tuple[int, ...], role: Role) -> StoredMatrix:
        """Reads the matrix that a 16-bit checkpoint would keep in the tensor of this name."""
        parts = [name + suffix for suffix in _QUANTIZED_SUFFIXES]
        if any(part in self for part in parts) or (self.quantization and self._holds_codes(name)):
            matrix = read_compressed_tensors(self._quantized_layer(name, shape, "fp8", "compressed-tensors"))
        else:
            matrix = StoredMatrix(self._read_floats(name, shape, role))
        self._note_loaded(name, *parts)
        return matrix

    def _recipe(self, quantize: QuantizeChoice | None) -> Recipe | None:
        if quantize is None:
            return None
        return Recipe(quantize, int((self.config.get("text_config") or self.config)["num_hidden_layers"]))

    def _holds_codes(self, name: str) -> bool:
        return name in self and self._files.tensors[name].dtype not in FLOAT_DTYPES

    def _read_floats(self, name: str, shape: tuple[int, ...], role: Role) -> MatrixWeights:
        tensor = self._files.find(name, FLOAT_DTYPES, shape)
        inputs = shape[-1]
        recipe = self._recipe(self.quantize)
        if recipe and (scheme := recipe.scheme(tensor, role)):
            return quantizer.quantize(tensor, scheme)
        if recipe and role != "control" and inputs not in self._unquantized_widths:
            self._unquantized_widths.add(inputs)
            logger.warning(
                "%s and any other matrix of %d inputs is not quantized, since that is no multiple of %d",
                name,
                inputs,
                GROUP_ALIGNMENT,
            )
        return tensor.read().reshape(-1, inputs)

    def _quantized_layer(self, name: str, shape: tuple[int, ...], *packings: str) -> QuantizedLayer:
        """Describes a layer whose tensors are those of one of these packings, if config.json names one of them."""
        if self.quantization is None:
            raise StartupError(f"{name} is quantized, but config.json has no quantization_config to say how.")
        if self.quantization.packing not in packings:
            raise StartupError(f"{name} is not stored as {self.quantization.packing}, which config.json names.")
        return QuantizedLayer(self._files, self.quantization, name, shape)

    def _note_loaded(self, *names: str) -> None:
        if self._progress:
            self._progress.advance(sum(self._files.tensors[name].byte_count for name in names if name in self))
