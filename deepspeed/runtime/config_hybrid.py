"""The section of the hybrid engine."""

from deepspeed.runtime.config_utils import Count, Section, idle, refused


class HybridEngineConfig(Section):
    enabled: bool = refused(False, "The hybrid engine; `generate` works without it.")
    max_out_tokens: Count = idle(512)
    inference_tp_size: Count = idle(1)
    release_inference_cache: bool = idle(False)
    pin_parameters: bool = idle(True)
    tp_gather_partition_size: Count = idle(8)
    enable_graph_capture: bool = idle(False, "", "enable_cuda_graph")
