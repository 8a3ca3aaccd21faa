"""The `ds_plan` command: which stage and offload let a transformers model train on given GPUs."""
