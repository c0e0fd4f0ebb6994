"""A worker's Ray actor. It is a class of its own because Ray imports it by name in a fresh process."""

import ray
from vllm.v1.executor.ray_executor_v2 import RayWorkerProc


class CpuActor(RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        return ray.get_runtime_context().get_node_id(), []
