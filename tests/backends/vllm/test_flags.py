"""Tests which of vLLM's flags are refused, how they are passed on, and which parsers a model gets."""

import shlex

import pytest

from preheat.backends.vllm.server.flags import Flags
from preheat.backends.vllm.server.parsers import choose_parsers
from preheat.errors import StartupError
from tests.support.templates import makers_template


def checked(text):
    return Flags.checked(shlex.split(text))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("--host 0.0.0.0", "--host"),
        ("--kv_transfer_config {}", "--kv-transfer-config"),
        ("--kv-transfer-config={}", "--kv-transfer-config"),
        ("--kv-transfer-config.kv_role kv_both", "--kv-transfer-config"),
        ("--kv_transfer.kv_connector_extra_config.a+=1,2", "--kv-transfer-config"),
        ("--seed 1 --trust-request-chat", "--trust-request-chat-template"),
        ("--no-enable-prefix-caching", "prefix cache"),
        ("--disable-prefix-caching", "prefix cache"),
        ("--no-disable-log-requests", "writes prompts"),
        ("--no-disable-prompt-emb", "tensors"),
        ("-dp 2", "--data-parallel-size"),
        ("-dp=2", "--data-parallel-size"),
        ("-dpl 2", "long name"),
        ("-n2", "long name"),
        ("-- --host", "long name"),
        ("""-sc '{"method": "suffix"}'""", "every tenant"),
        ("--speculative_conf.method=suffix", "every tenant"),
        ("--distributed-executor ray", "its processes"),
        ("--conf other.yaml", "abbreviated"),
        ("--config", "Cannot read"),
        ("owner/name", "no flag"),
    ],
)
def test_a_flag_that_would_break_isolation_is_refused_in_any_spelling(text, named):
    with pytest.raises(StartupError, match=named):
        checked(text)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("api_key: secret", "--api-key"),
        ("enable-prefix-caching: false", "prefix cache"),
        ("kv-events-config: {enable_kv_cache_events: true}", "--kv-events-config"),
        ("speculative_config: {method: suffix}", "every tenant"),
        ("seed: [1, --port, 80]", "--port"),
        ("config: other.yaml", "cannot name another"),
        ("- a list", "must map"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_config_file_is_checked_too(tmp_path, content, named):
    (tmp_path / "vllm.yaml").write_text(content)
    with pytest.raises(StartupError, match=named):
        checked(f"--config={tmp_path}/vllm.yaml")


def test_a_config_file_is_passed_on_as_flags_before_the_command_lines(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text("max_model_len: -1\nenable-lora: false\nheadless: false\nhf-overrides: {a_b: 1}\nseed: 1")
    flags = checked(f"--seed 2 --config {file} -tp=2 -O3 -cc.custom_ops+ a,b -dp 1 --tool-call-pars hermes")
    assert shlex.join(flags.words_without()) == (
        """--max-model-len=-1 --no-enable-lora --hf-overrides '{"a_b": 1}' --seed 1 --seed 2 """
        "--tensor-parallel-size 2 --optimization-level 3 --compilation-config.custom_ops+ a,b "
        "--data-parallel-size 1 --tool-call-parser hermes"
    )


def test_only_flags_that_may_change_the_kv_change_the_identity():
    settings = checked("--quantization fp8 --hf-overrides.rope_theta 5").state_settings()
    assert checked("--hf_overrides.rope_theta=5 --max-num-seqs 4 -q fp8").state_settings() == settings
    assert checked("--quantization fp8 --hf-overrides.rope_theta 6").state_settings() != settings
    assert checked("--quantization fp8 --hf-overrides.rope_theta 5 --some-new-flag").state_settings() != settings


@pytest.mark.parametrize(
    ("template", "model_type", "parsers"),
    [
        ("qwen2_5", "qwen2", ("hermes", None)),
        ("qwen3", "qwen3_moe", ("hermes", "qwen3")),
        ("qwen3_instruct_2507", "qwen3_moe", ("hermes", None)),
        ("qwen3_coder", "qwen3_moe", ("qwen3_xml", None)),
        ("qwen3_5_think", "qwen3_5", ("qwen3_xml", "qwen3")),
        ("deepseek_r1_distill", "llama", (None, "deepseek_r1")),
        ("glm5", "glm_moe_dsa", ("glm47", "glm47")),
        ("gemma4", "gemma4", ("gemma4", "gemma4")),
        ("gptoss", "gpt_oss", ("openai", None)),
        ("llama3_1", "llama", ("llama3_json", None)),
        ("olmo3_think", "olmo3", ("olmo3", "olmo3")),
        ("olmo3_instruct", "olmo3", ("olmo3", None)),
        ("mistral_medium_3_5", "mistral3", ("mistral", "mistral")),
        ("laguna_v3", "laguna", ("poolside_v1", "poolside_v1")),
        ("muse_spark", "muse_spark", ("muse", "muse")),
        ("muse_glimmer", "muse_glimmer", ("muse_glimmer", "muse_glimmer")),
        ("inkling", "inkling_mm_model", ("inkling", "inkling")),
        ("smollm2", "llama", (None, None)),
    ],
)
def test_parsers_are_chosen_from_the_makers_template(template, model_type, parsers):
    assert choose_parsers(makers_template(template), model_type) == parsers
