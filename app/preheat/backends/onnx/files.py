"""This module finds an ONNX export's graphs, in a folder or on the Hugging Face hub."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from blake3 import blake3

from preheat.errors import StartupError
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import HUB_ID, find_model, list_files, split_pin

_GRAPH_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/(?P<file>.+\.onnx)")
_MERGED_DECODER = "decoder_model_merged"
_DEFAULT_DECODERS = (f"{_MERGED_DECODER}.onnx", f"onnx/{_MERGED_DECODER}.onnx", "model.onnx", "onnx/model.onnx")
"""If a source names no graph, the first of these that it has is the decoder."""


@dataclass(frozen=True)
class Export:
    """These are the local paths of one exported model."""

    folder: Path
    """This folder has the tokenizer and the config. The graphs may lie in a folder inside it."""
    decoder: Path
    encoder: Path | None

    def fingerprint(self) -> bytes:
        """Returns a hash of the graphs, and of the files of external weights that they name."""
        hasher = blake3(derive_key_context="preheat ONNX export v1")
        graphs = [self.decoder, self.encoder] if self.encoder else [self.decoder]
        for graph in graphs:
            content = graph.read_bytes()
            named_paths = [path for path in sorted(graph.parent.iterdir()) if path.name.encode() in content]
            for path in [graph, *named_paths]:
                if path.is_file():
                    hasher.update(blake3(max_threads=blake3.AUTO).update_mmap(path).digest())
        return hasher.digest()


def is_onnx(source: str) -> bool:
    """Says whether the source is an ONNX export. A folder or repository that also has safetensors is not one."""
    unpinned, _ = split_pin(source)
    if unpinned.endswith(".onnx"):
        return True
    names = _file_names(source)
    has_graph = any(name.endswith(".onnx") for name in names)
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    return has_graph and not has_safetensors


def find_export(source: str) -> Export:
    """Returns the export's files, and downloads them first if they are on the hub.

    The source is a folder or a hub id, or one graph in either, such as `owner/name/onnx/model_q4.onnx`.
    """
    location, decoder_name = _locate_decoder(source)
    encoder_name = decoder_name.replace(_MERGED_DECODER, "encoder_model")
    # The wildcards take in the files of external weights, whose names start with their graph's.
    folder = find_model(location, [*TEXT_FILES, "preprocessor_config.json", f"{decoder_name}*", f"{encoder_name}*"])
    if not (folder / decoder_name).is_file():
        raise StartupError(f"{location} has no {decoder_name}.")
    has_encoder = encoder_name != decoder_name and (folder / encoder_name).exists()
    return Export(folder, folder / decoder_name, folder / encoder_name if has_encoder else None)


def _locate_decoder(source: str) -> tuple[str, str]:
    """Returns the folder or hub id that holds the export, and the path of the decoder's graph within it."""
    path = Path(source).expanduser()
    if path.is_file():
        is_beside_config = (path.parent / "config.json").exists()
        folder = path.parent if is_beside_config else path.absolute().parent.parent
        return str(folder), str(path.absolute().relative_to(folder.absolute()))
    unpinned, pin = split_pin(source)
    if on_hub := _GRAPH_ON_HUB.fullmatch(unpinned):
        return on_hub["repo"] + pin, on_hub["file"]
    if unpinned.endswith(".onnx"):
        raise StartupError(f"There is no file {source}. One on the hub is owner/name/onnx/model.onnx.")

    names = _file_names(source)
    for decoder_name in _DEFAULT_DECODERS:
        if decoder_name in names:
            return source, decoder_name
    graphs = ", ".join(sorted(name for name in names if name.endswith(".onnx")))
    raise StartupError(f"It has no model.onnx or {_MERGED_DECODER}.onnx. Name its decoder, one of: {graphs}.")


def _file_names(source: str) -> Collection[str]:
    """Lists the files of a hub repository, or of a folder and its onnx/ folder.

    Any other source has no files. The backend that it then goes to will say what is wrong with it.
    """
    folder = os.path.expanduser(source)
    if not os.path.exists(folder) and HUB_ID.fullmatch(source):
        return list_files(source)
    if not os.path.isdir(folder):
        return []
    paths = [*Path(folder).glob("*"), *Path(folder).glob("onnx/*")]
    return [str(PurePosixPath(path.relative_to(folder))) for path in paths]
