"""Counts the parameters, operations and time of a model's forward pass, module by module."""
