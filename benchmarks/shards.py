"""Writes a checkpoint's tensors in shards, on all cores."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from safetensors.numpy import save_file

from preheat.devices.base import Weights

MakeTensors = Callable[[], Mapping[str, Weights]]
"""It returns the tensors in which one parameter is stored, by name. It is sent to another process to be called."""


def write_shards(folder: Path, parameters: Mapping[str, MakeTensors]) -> None:
    """Replaces the folder's weights and their index. Each layer has its own file, so that all cores can write."""
    for old_weights in folder.glob("model*.safetensors"):
        old_weights.unlink()
    shards: dict[Path, list[MakeTensors]] = defaultdict(list)
    for name, make_tensors in parameters.items():
        part = re.sub(r"^(model\.)?(language_model\.)?(layers\.)?", "", name).split(".")[0]
        shards[folder / f"model-{part}.safetensors"].append(make_tensors)
    with ProcessPoolExecutor() as processes:
        written = zip(shards, processes.map(_write_shard, shards, shards.values()), strict=True)
        weight_map = {name: path.name for path, names in written for name in names}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_shard(path: Path, parameters: list[MakeTensors]) -> list[str]:
    tensors = {name: tensor for make_tensors in parameters for name, tensor in make_tensors().items()}
    save_file(tensors, path, metadata={"format": "pt"})
    return list(tensors)
