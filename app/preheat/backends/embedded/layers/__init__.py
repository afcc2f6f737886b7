"""The building blocks of model families. Each loads its weights onto a device, and computes when it is called."""

from preheat.backends.embedded.layers.attention import Attention
from preheat.backends.embedded.layers.convolution import ShortConv
from preheat.backends.embedded.layers.linear import GatedMLP, Linear
from preheat.backends.embedded.layers.loader import Loader
from preheat.backends.embedded.layers.norm import RMSNorm

__all__ = ["Attention", "GatedMLP", "Linear", "Loader", "RMSNorm", "ShortConv"]
