"""The kinds of parallelism that split a model or a sequence among ranks."""
