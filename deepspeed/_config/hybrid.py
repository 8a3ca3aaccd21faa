"""The section of the hybrid engine."""

from .base import Count, EverydaySection, hint, works


class HybridEngineConfig(EverydaySection):
    """The config's `hybrid_engine` section, for runs that generate between updates."""

    enabled: bool = works(False, "At stage 3, `generate` gathers the model once, and each rank goes at its own pace.")
    pin_parameters: bool = works(True, "If false, `generate` gathers layer by layer, within the stage-3 limits.")
    release_inference_cache: bool = works(False, "After `generate`, return idle memory to the device.")
    max_out_tokens: Count = hint(512, "The model's cache grows as it needs to.")
    inference_tp_size: Count = hint(1, "Each rank generates from its own prompts, with all of the model.")
    tp_gather_partition_size: Count = hint(8)
    enable_graph_capture: bool = hint(False, "", "enable_cuda_graph")
