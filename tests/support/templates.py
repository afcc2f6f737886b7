"""This module reads the model makers' own chat templates, which `scripts/install` unpacks from two packages."""

import ast
import sys
from pathlib import Path

from tests.support.needs import missing

_ROOT = Path(sys.prefix, "chat-templates")
_FOLDERS = {"trl": _ROOT / "trl" / "chat_templates", "llama.cpp": _ROOT / "llama.cpp"}
_INSTALLERS = {"trl": "scripts/install test", "llama.cpp": "scripts/install test --all"}

FAMILIES = {
    "Qwen3.5": ("qwen3_5_think",),
    "Qwen3-Coder": ("qwen3_coder",),
    "Gemma 4": ("gemma4",),
    "gpt-oss": ("gptoss",),
    "GLM-4.5": ("glm4moe",),
    "GLM-5": ("glm5",),
    "LFM2.5": ("lfm2_2_5_v4",),
    "DeepSeek V3": ("deepseekv3_v2",),
    "DeepSeek V4": ("deepseekv4_1_flash",),
    "Muse": ("muse_spark",),
    "Inkling": ("inkling",),
    "Kimi K2": ("moonshotai-Kimi-K2", "llama.cpp"),
    "Kimi K3": ("Kimi-K3", "llama.cpp"),
    "MiniMax M2": ("MiniMax-M2", "llama.cpp"),
    "MiniMax M3": ("MiniMax-M3", "llama.cpp"),
}
"""Between them, these templates have every kind of reply format. Each has the arguments of `makers_template`."""


def _folder(package):
    """Returns a package's folder of templates. If that is not installed, the test is reported as missing it."""
    if not _FOLDERS[package].is_dir():
        missing(f"the chat templates of {package} are not installed; {_INSTALLERS[package]} does that")
    return _FOLDERS[package]


def makers_template(name, package="trl"):
    """Returns a template's source."""
    return (_folder(package) / f"{name}.jinja").read_text()


def makers_templates(package):
    """Returns every template's source by its name. trl's copies for training are its own work, and are left out."""
    paths = sorted(_folder(package).glob("*.jinja"))
    return {path.stem: path.read_text() for path in paths if not path.stem.endswith("_training")}


def response_template(name):
    """Returns one of trl's response templates. Its module needs PyTorch, so only its constants are evaluated."""
    source = (_folder("trl").parent / "chat_template_utils.py").read_text()
    values = {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True}
    for node in ast.parse(source).body:
        is_constant = isinstance(node, ast.Assign) and not any(isinstance(inner, ast.Call) for inner in ast.walk(node))
        if is_constant:
            exec(compile(ast.Module([node], []), "trl", "exec"), values)
        if f"{name}_template" in values:
            return values[f"{name}_template"]
    raise LookupError(name)
