"""The config models, and the reading of config files. docs/config.md is generated from them."""
