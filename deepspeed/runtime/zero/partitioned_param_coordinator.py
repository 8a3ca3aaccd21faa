"""What clients call after running the model in a way that upstream's recorded order of modules would not survive."""


class PartitionedParameterCoordinator:
    """A plan is checked against every pass and mends itself (plan.py), so there is never anything to invalidate."""

    def is_invalid_trace(self) -> bool:
        return False

    def _invalidate_trace(self) -> None:
        pass
