"""The platform is vLLM's own for CPUs, with PyTorch in place of its native kernels."""

from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchOnlyPlatform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops[:] = ["none"]
        # On x86 the parent insists on triton-cpu. It keeps its runner without Triton for other processors.
        with patch.object(cls, "get_cpu_architecture", return_value=CpuArchEnum.OTHER):
            super().check_and_update_config(vllm_config)

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        from vllm_on_cpu.kernels import KERNELS

        for kernel in KERNELS:
            setattr(torch.ops._C, kernel.__name__, kernel)

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "vllm_on_cpu.attention.TorchAttentionBackend"
