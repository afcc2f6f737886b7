"""A stack of layers, each of which mixes tokens and then runs a gated MLP. A family says how its weights make one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.models.config import DecoderConfig
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import (
    AnyDevice,
    AnyStore,
    Attention,
    Batch,
    Convolution,
    Floats,
    Matrix,
    ModelOutput,
    Norm,
    SequenceChunk,
    Vector,
)


@dataclass(frozen=True)
class Layer(Generic[Matrix, Vector]):
    mixer_norm: Norm[Vector]
    mixer_in: Matrix
    mixer: Attention[Vector] | Convolution[Vector]
    mixer_out: Matrix
    mlp_norm: Norm[Vector]
    gate_up: Matrix
    down: Matrix


class Decoder(Model):
    def _describe(self, config: DecoderConfig) -> None:
        self.shape = config.shape
        self.vocabulary = config.vocab_size
        self.context = config.max_position_embeddings
        self.kv_settings = config.rope_parameters.identity
        self._frequencies = config.rope_parameters.frequencies(self.shape.head_size)
        self._width = config.hidden_size
        self._is_tied = config.tie_word_embeddings

    def _assemble(
        self, checkpoint: ModelWeights, device: AnyDevice, layers: list[Layer[Any, Any]], norm: Norm[Any]
    ) -> None:
        def table(name: str) -> Any:
            return device.matrix(checkpoint.tensor(name, self.vocabulary, self._width))

        self._device, self._layers, self._norm = device, layers, norm
        # Some checkpoints with tied weights keep them under the head's name alone.
        embedding = "model.embed_tokens.weight"
        self._embedding = table("lm_head.weight" if self._is_tied and embedding not in checkpoint else embedding)
        self._head = self._embedding if self._is_tied else table("lm_head.weight")

    def forward(
        self, spans: list[SequenceChunk], store: AnyStore, meanwhile: Callable[[], None] = lambda: None
    ) -> ModelOutput:
        device = self._device
        step = store.step(batch := Batch(spans, self._frequencies, meanwhile))
        if (output := step.repeat()) is not None:
            return output
        x = step.embed(self._embedding)
        for layer in self._layers:
            inputs, mixer = device.linear(x, layer.mixer_in, layer.mixer_norm), layer.mixer
            mixed = step.attend(inputs, mixer) if isinstance(mixer, Attention) else step.convolve(inputs, mixer)
            if layer is self._layers[-1]:  # all the state is there, so the rest matters only for logits
                if not batch.picks:
                    return step.finish(None)
                x, mixed = step.pick(x), step.pick(mixed)
            device.add_linear(x, mixed, layer.mixer_out)
            device.add_linear(x, device.linear(x, layer.gate_up, layer.mlp_norm), layer.down)
        return step.finish((x, device.linear(x, self._head, self._norm)))

    def logits(self, activations: Floats) -> Floats:
        device = self._device
        return device.download(device.linear(device.upload(activations), self._head, self._norm))[0]
