"""Llama: pre-norm layers of grouped-query attention and a SwiGLU MLP."""

from preheat.backends.embedded.layers import Attention, GatedMLP, Linear, Loader, MixtureOfExperts, RMSNorm
from preheat.backends.embedded.models.decoder import Decoder
from preheat.backends.embedded.models.llama_config import LlamaConfig
from preheat.devices.base import AnyStep, AnyTensor


class LlamaLayer:
    """Computes `x += output(attention(norm(x)))`, and then `x += mlp(norm(x))`."""

    def __init__(self, loader: Loader, config: LlamaConfig, index: int, mlp: GatedMLP | MixtureOfExperts) -> None:
        width = config.hidden_size
        epsilon = config.norm_epsilon
        biases = config.biases
        spec = config.layer_spec(index)
        self_attn = loader.under("self_attn")

        self.attention_norm = RMSNorm.load(loader, "input_layernorm", width, epsilon)
        self.attention = Attention.load(
            self_attn, index, width, spec, bias=biases.qkv, head_norms=config.head_norms, epsilon=epsilon
        )
        self.output = Linear.load(self_attn, spec.query_width, {"o_proj": width}, bias=biases.output)
        self.mlp_norm = RMSNorm.load(loader, "post_attention_layernorm", width, epsilon)
        self.mlp = mlp

    def forward(self, x: AnyTensor, step: AnyStep, *, is_last: bool) -> AnyTensor:
        attended = self.attention(x, step, norm=self.attention_norm)
        if is_last:
            x, attended = step.select_rows(x), step.select_rows(attended)
        x = self.output(attended, residual=x)
        return self.mlp(x, norm=self.mlp_norm, residual=x)


def load_mlp(loader: Loader, config: LlamaConfig) -> GatedMLP:
    """Returns the MLP of the layer that the loader is for."""
    return GatedMLP(loader.under("mlp"), config.hidden_size, config.intermediate_size, bias=config.biases.mlp)


class Llama(Decoder[LlamaConfig]):
    config_class = LlamaConfig

    def load_layer(self, loader: Loader, index: int) -> LlamaLayer:
        return LlamaLayer(loader, self.config, index, load_mlp(loader, self.config))
