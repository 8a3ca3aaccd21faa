"""The config's `pipeline` section."""

from .base import Count, EverydaySection, hint, works


class PipelineConfig(EverydaySection):
    stages: Count | None = works(None, "Checked against the module's number of stages.")
    activation_checkpoint_interval: Count = works(0, "Above 0, it replaces the module's argument of that name.")
    seed_layers: bool = hint(False, "The module's argument decides; a warning says if that is off.")
    partition: str = hint("best", "The module's `partition_method` decides.")
    pipe_partitioned: bool = hint(True)
    grad_partitioned: bool = hint(True)
    use_reentrant: bool | None = hint(None, "Recomputation is not reentrant.")
