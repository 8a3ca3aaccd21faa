"""ZeRO: the sharding core."""
