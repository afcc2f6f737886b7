"""These plug-ins let PyPI's unmodified vLLM, which is built for CUDA, run on a CPU. They are only for tests.

They replace attention, the runner's few native kernels, and the copies to and from the offloading region. The server,
the scheduler, the models and the offloading are vLLM's own. They use private names, so vLLM's version is pinned.
There is no `logit_bias`, and no speculative decoding.
"""


def platform_class() -> str:
    return "vllm_on_cpu.platform.TorchOnlyPlatform"


def allow_offloading() -> None:
    """Gives the offloading connector a worker that copies within the host's memory. Its own refuses a CPU."""
    from vllm.v1.kv_offload.tiering import spec

    from vllm_on_cpu.offloading import HostCopyWorker

    spec.CPUOffloadingWorker = HostCopyWorker
    spec.TieringOffloadingSpec.get_worker = spec.TieringOffloadingSpec.create_worker
