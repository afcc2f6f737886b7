"""The `HostCopyWorker` stands in for the CUDA copies between vLLM's blocks and its offloading region."""

import ctypes

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult


class HostCopyWorker(OffloadingWorker):
    """Each job is done by the time that it has been submitted."""

    def __init__(self, kv_caches, blocks_per_chunk, mmap_region, **_):
        assert blocks_per_chunk == 1
        self._groups = kv_caches.group_data_refs
        self._region = mmap_region
        self._views = [mmap_region.create_next_worker_view(tensor.page_size_bytes) for tensor in kv_caches.tensors]
        self._finished = []

    def submit_store(self, job_id, device_ptrs, dst_spec):
        for block, chunk, size in self._addresses(device_ptrs, dst_spec):
            ctypes.memmove(chunk, block, size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for block, chunk, size in self._addresses(device_ptrs, src_spec):
            ctypes.memmove(block, chunk, size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass

    def shutdown(self):
        self._views.clear()
        self._region.cleanup()

    def _addresses(self, device_ptrs, region_spec):
        """Yields the address in the block, the address in the region, and the size, of each layer of each block."""
        layers_of_blocks = zip(device_ptrs.ptrs.tolist(), device_ptrs.sizes.tolist(), strict=True)
        first = 0
        for layers, block_count in zip(self._groups, device_ptrs.group_block_counts, strict=True):
            for layer in layers:
                for slot in region_spec.block_ids[first : first + block_count]:
                    address, size = next(layers_of_blocks)
                    yield address, self._views[layer.tensor_idx][slot].data_ptr(), size
            first += block_count
