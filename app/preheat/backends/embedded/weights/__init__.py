"""Reads a Hugging Face checkpoint's configuration and weights, quantized or not, and quantizes them if it is asked."""

from preheat.backends.embedded.weights.model_weights import ModelWeights
from preheat.backends.embedded.weights.quantization_config import read_quantization
from preheat.backends.embedded.weights.quantizer import Role
from preheat.backends.embedded.weights.unpacking import StoredMatrix

__all__ = ["ModelWeights", "Role", "StoredMatrix", "read_quantization"]
