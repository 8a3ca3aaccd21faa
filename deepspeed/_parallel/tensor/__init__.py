"""AutoTP splits a model's layers among the ranks of a group. docs/parallelism.md is the manual."""
