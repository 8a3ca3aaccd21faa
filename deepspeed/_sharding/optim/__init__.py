"""The update: masters, the optimizer step, and the loss scale."""
