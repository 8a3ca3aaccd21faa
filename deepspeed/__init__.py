"""An independent, drop-in implementation of DeepSpeed."""
