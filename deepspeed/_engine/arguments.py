"""The command-line flags that training scripts take on this package's behalf."""

import argparse


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Give a script the flags `--deepspeed` and `--deepspeed_config`.

    Args:
        parser: The script's parser, which is returned.
    """
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use: train with DeepSpeed")
    group.add_argument("--deepspeed_config", help="the config file, which deepspeed.initialize(args=...) reads")
    return parser
