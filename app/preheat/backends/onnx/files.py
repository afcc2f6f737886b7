"""Finds an ONNX export's graphs, in a folder or on the hub."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from blake3 import blake3

from preheat.errors import StartupError
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import HUB_ID, find_model, list_files

_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/(?P<file>.+\.onnx)")
_MERGED = "decoder_model_merged"
_USUAL = [f"{folder}{name}.onnx" for name in (_MERGED, "model") for folder in ("", "onnx/")]


@dataclass(frozen=True)
class Export:
    folder: Path
    """That of its tokenizer and config."""
    decoder: Path
    encoder: Path | None

    def fingerprint(self) -> bytes:
        """Of the graphs, and of the weights in files that they name."""
        hasher = blake3(derive_key_context="preheat ONNX export v1")
        for graph in filter(None, (self.decoder, self.encoder)):
            content = graph.read_bytes()
            named = [path for path in sorted(graph.parent.iterdir()) if path.name.encode() in content]
            for path in filter(Path.is_file, [graph, *named]):
                hasher.update(blake3(max_threads=blake3.AUTO).update_mmap(path).digest())
        return hasher.digest()


def is_onnx(source: str) -> bool:
    """Where there are safetensors too, those are meant."""
    if source.endswith(".onnx"):
        return True
    names = _listing(source)
    return any(name.endswith(".onnx") for name in names) and not any(name.endswith(".safetensors") for name in names)


def find_export(source: str) -> Export:
    """A folder or a hub id; or one graph in either, such as `owner/name/onnx/model_q4.onnx`."""
    path, on_hub = Path(source).expanduser(), _ON_HUB.fullmatch(source)
    if path.is_file():
        folder = path.parent if (path.parent / "config.json").exists() else path.absolute().parent.parent
        source, graph = str(folder), str(path.absolute().relative_to(folder.absolute()))
    elif on_hub:
        source, graph = on_hub["repo"], on_hub["file"]
    elif source.endswith(".onnx"):
        raise StartupError(f"There is no file {source}. One on the hub is owner/name/onnx/model.onnx.")
    else:
        names = _listing(source)
        if not (graph := next((name for name in _USUAL if name in names), "")):
            graphs = ", ".join(sorted(name for name in names if name.endswith(".onnx")))
            raise StartupError(f"It has no model.onnx or {_MERGED}.onnx. Name its decoder, one of: {graphs}.")
    encoder = graph.replace(_MERGED, "encoder_model")
    folder = find_model(source, [*TEXT_FILES, "preprocessor_config.json", f"{graph}*", f"{encoder}*"])
    if not (folder / graph).is_file():
        raise StartupError(f"{source} has no {graph}.")
    return Export(
        folder, folder / graph, folder / encoder if encoder != graph and (folder / encoder).exists() else None
    )


def _listing(source: str) -> Collection[str]:
    """Returns nothing for a source that is neither a folder nor a hub id. Its backend will say what is wrong."""
    folder = os.path.expanduser(source)
    if not os.path.exists(folder) and HUB_ID.fullmatch(source):
        return list_files(source)
    paths = [*Path(folder).glob("*"), *Path(folder).glob("onnx/*")] if os.path.isdir(folder) else []
    return [str(PurePosixPath(path.relative_to(folder))) for path in paths]
