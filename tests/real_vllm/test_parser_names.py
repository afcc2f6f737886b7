"""Tests that vLLM has every parser that preheat can choose. It reads vLLM's source, which is slow to import."""

import ast

from preheat.backends.vllm.server import parsers
from tests.support.cpu_vllm import PROGRAM


def registered(package):
    """Returns the keys of the table from which one of vLLM's packages registers its parsers."""
    (path,) = PROGRAM.parents[1].glob(f"lib/python*/site-packages/vllm/{package}/__init__.py")
    (table,) = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Dict))
    return set(ast.literal_eval(table))


def test_vllm_has_every_tool_parser():
    by_model_type = {each.tools for each in parsers._PARSERS_BY_MODEL_TYPE.values()}
    assert by_model_type | {name for _, name in parsers._TOOL_PARSERS} <= registered("tool_parsers")


def test_vllm_has_every_reasoning_parser():
    names = {each.reasoning for each in parsers._PARSERS_BY_MODEL_TYPE.values()}
    names |= {name for _, name in parsers._REASONING_PARSERS_BY_MARKERS} | set(parsers._REASONING_PARSERS.values())
    assert names <= registered("reasoning")
