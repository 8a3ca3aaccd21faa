"""`initialize`, the engines that it returns, and the optimizers, schedulers and loaders around them."""
