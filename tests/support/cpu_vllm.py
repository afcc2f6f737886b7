"""These constants say where `scripts/install-vllm` puts a vLLM that runs on a CPU, and how to start it."""

import os
from pathlib import Path

PROGRAM = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "preheat-ci/vllm-0.35.0/bin/vllm"

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

FLAGS = "--enforce-eager --dtype float32 --max-num-seqs 8 --block-size 16 --kv-cache-memory-bytes 256M"

LFM2_FLAGS = """--hf-overrides '{"conv_dim": 64, "block_dim": 64}'"""
"""vLLM reads these two fields, which the tiny LFM2 in tests/fixtures/models lacks."""
