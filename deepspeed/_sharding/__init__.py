"""ZeRO: the sharding core. docs/architecture.md is its map."""
