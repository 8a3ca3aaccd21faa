"""Model state that is kept off the device, in host memory or in a file."""
