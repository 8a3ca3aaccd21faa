"""Upstream DeepSpeed's checkpoint formats: reading them, and writing them for it to resume from."""
