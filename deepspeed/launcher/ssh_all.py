"""Run a shell command on every host of a hostfile, through pdsh. With no hostfile it runs on this machine."""

import argparse
import os
from collections.abc import Sequence

from .arguments import DEFAULT_HOSTFILE
from .errors import LaunchError
from .files import read_hostfile


def main(args: Sequence[str] | None = None) -> None:
    """The `ds_ssh` command. As with ssh, the words of the command are joined and read by a shell."""
    parser = argparse.ArgumentParser(prog="ds_ssh", description=__doc__)
    parser.add_argument("-f", dest="hostfile", metavar="FILE", help=f"the hostfile ({DEFAULT_HOSTFILE})")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    parsed = parser.parse_args(args)
    if not parsed.command:
        parser.error("there is no command to run")
    program = ["sh", "-c", " ".join(parsed.command)]
    try:
        if parsed.hostfile or os.path.exists(DEFAULT_HOSTFILE):
            hosts = read_hostfile(parsed.hostfile or DEFAULT_HOSTFILE)
            program = ["pdsh", "-S", "-R", "ssh", "-w", ",".join(hosts), *parsed.command]
        os.execvp(program[0], program)
    except LaunchError as error:
        parser.exit(1, f"ds_ssh: error: {error}\n")
    except OSError as error:
        parser.exit(1, f"ds_ssh: error: cannot run {program[0]}: {error.strerror}\n")
