"""The building blocks of model families. Each loads its weights onto a device, and computes when it is called."""

from preheat.backends.embedded.layers.attention import Attention
from preheat.backends.embedded.layers.convolution import ShortConv
from preheat.backends.embedded.layers.delta_net import DeltaNet
from preheat.backends.embedded.layers.experts import MixtureOfExperts
from preheat.backends.embedded.layers.linear import GatedMLP, Linear
from preheat.backends.embedded.layers.loader import Loader
from preheat.backends.embedded.layers.norm import RMSNorm, read_gain
from preheat.backends.embedded.layers.projection import Projection

__all__ = [
    "Attention",
    "DeltaNet",
    "GatedMLP",
    "Linear",
    "Loader",
    "MixtureOfExperts",
    "Projection",
    "RMSNorm",
    "ShortConv",
    "read_gain",
]
