"""Sequence parallelism and tiled compute, for long sequences. docs/parallelism.md is the manual."""
