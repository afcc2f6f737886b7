"""Makes tiny quantized checkpoints from the layers that tests/fixtures/make_quantized.py had their makers pack."""

import json

import numpy as np

from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.runner import Runner
from preheat.devices.batch import Batch, SequenceChunk
from tests.support.models import FIXTURES, altered

PACKED = FIXTURES / "quantized"
CASES = sorted(path.stem for path in PACKED.glob("*.safetensors"))


def read_tensors(path):
    """Returns a safetensors file's metadata, and each tensor's type, shape and bytes. NumPy's reader has no FP8."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    metadata, data = header.pop("__metadata__", {}), content[start:]
    return metadata, {name: (e["dtype"], e["shape"], data[slice(*e["data_offsets"])]) for name, e in header.items()}


def write_tensors(path, tensors):
    header, offset = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, offset + len(data)]}
        offset += len(data)
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + b"".join(data for _, _, data in tensors.values()))


def replace_tensors(folder, changes):
    """Sets tensors of a folder's checkpoint, each to a type, a shape and bytes. It removes those that are None."""
    _, tensors = read_tensors(folder / "model.safetensors")
    write_tensors(folder / "model.safetensors", {name: entry for name, entry in (tensors | changes).items() if entry})
    return folder


def as_float32(weights):
    return "F32", weights.shape, weights.astype(np.float32).tobytes()


def makers_weights(case):
    """Returns the weights that a case's maker reads from its packed tensors, by their 16-bit tensors' names."""
    return dict(np.load(PACKED / f"{case}.npz"))


def description(case):
    """Returns a case's `family` and `quantization_config`."""
    return json.loads(read_tensors(PACKED / f"{case}.safetensors")[0]["case"])


def quantized(case, folder, **config):
    """Writes a tiny model in which the case's layers are packed. `config` sets keys of its config.json."""
    described = description(case)
    altered(described["family"], folder, **{"quantization_config": described["quantization_config"]} | config)
    _, packed = read_tensors(PACKED / f"{case}.safetensors")
    return replace_tensors(folder, dict.fromkeys(makers_weights(case)) | packed)


def twin(case, folder):
    """Writes the same model as `quantized` does, with the maker's dequantized weights in place of the packed ones."""
    altered(description(case)["family"], folder)
    return replace_tensors(folder, {name: as_float32(weights) for name, weights in makers_weights(case).items()})


def logits(weights, device):
    """Returns a model's logits after a short prompt, and after one token more."""
    model = describe_model(weights.config)
    model.load(weights, device)
    runner = Runner(model, device, device.store(model.cache_spec, 2, 1, 3))
    chunks = [(range(40, 59), 0), ([7], 19)]
    batches = [
        Batch([SequenceChunk(list(tokens), start, [0, 1], True, window_table=[1, 2])]) for tokens, start in chunks
    ]
    return np.array([runner.run(batch).results[0].copy() for batch in batches])
