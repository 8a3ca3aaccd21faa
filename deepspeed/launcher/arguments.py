"""The command line."""

import argparse
import sys
from collections.abc import Callable, Sequence

DEFAULT_HOSTFILE = "/job/hostfile"
DEFAULT_PORT = 29500
LAUNCHERS = ("pdsh", "ssh", "openmpi", "mpich", "impi", "mvapich", "slurm")

_NO_ELASTIC = "elastic training is not supported; a checkpoint resumes on any number of ranks, so restart the job"
_REFUSED = {
    "--autotuning": "there is no autotuner; set the batch size and the ZeRO stage in the config",
    "--elastic_training": _NO_ELASTIC,
    "--min_elastic_nodes": _NO_ELASTIC,
    "--max_elastic_nodes": _NO_ELASTIC,
}
_EXCLUSIVE = [
    ("include", "exclude"),
    ("include", "num_gpus"),
    ("include", "num_nodes"),
    ("exclude", "num_gpus"),
    ("exclude", "num_nodes"),
    ("module", "no_python"),
]


def _number(low: int, high: int = 2**31) -> Callable[[str], int | None]:
    def number(text: str) -> int | None:
        value = int(text)
        if value == -1:  # Upstream's spelling of "not given", which wrapper scripts pass on.
            return None
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"{value} is too {'small' if value < low else 'large'}")
        return value

    return number


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="deepspeed",
        usage="%(prog)s [options] user_script [user_args ...]",
        description="Run a training script once for each rank, on this machine or on a cluster.",
    )
    add = parser.add_argument
    add("user_script", help="what each rank runs; everything after it is passed on untouched")

    add = parser.add_argument_group("which ranks").add_argument
    add("--num_gpus", "--num_accelerators", type=_number(1), metavar="N", help="ranks a node; CPU ranks if no GPU")
    add("--num_nodes", type=_number(1), metavar="N", help="use the hostfile's first N nodes")
    add("-H", "--hostfile", default=DEFAULT_HOSTFILE, metavar="FILE", help="lines of 'HOST slots=N' (%(default)s)")
    add("-i", "--include", default="", metavar="SPEC", help="use only these, as in 'node1@node2:0,2'")
    add("-e", "--exclude", default="", metavar="SPEC", help="use all but these, written as for --include")
    add("--master_addr", default="", metavar="HOST", help="where the ranks reach rank 0")
    add("--master_port", type=_number(1, 65535), metavar="PORT", help=f"rank 0's port ({DEFAULT_PORT})")

    add = parser.add_argument_group("how a rank runs").add_argument
    add("--module", action="store_true", help="user_script is a module, as for 'python -m'")
    add("--no_python", action="store_true", help="user_script is an executable")
    add("--no_local_rank", action="store_true", help="leave out the --local_rank=N argument")
    add("--venv_script", metavar="FILE", help="a shell file to source first on each node")
    add("--bind_cores_to_rank", action="store_true", help="give each rank CPU cores of its own")
    add("--bind_core_list", metavar="LIST", help="the cores to share out, as in '0-7,16-23'")
    add("--enable_each_rank_log", metavar="DIR", help="send each rank's output to a file in DIR")

    add = parser.add_argument_group("how other nodes are reached").add_argument
    add("--launcher", type=str.lower, choices=LAUNCHERS, help="pdsh by default, or ssh if pdsh is not installed")
    add("--launcher_args", default="", metavar="ARGS", help="more arguments for that program, in one string")
    add("--ssh_port", type=_number(1, 65535), metavar="PORT", help="the port of the nodes' ssh servers")
    add("--no_ssh_check", action="store_true", help="do not log in to the first node to ask for its address")
    add("--force_multi", action="store_true", help="go through --launcher even for one node")
    add("--no_ssh", action="store_true", help="start only this node's ranks; run the command on every node")
    add("--node_rank", type=_number(0), metavar="N", help="with --no_ssh, this node's place, from 0")

    add = parser.add_argument_group("the launcher itself").add_argument
    add("--save_pid", action="store_true", help="keep its process id in /tmp/PID.deepspeed while it runs")
    add("--log_level", default="info", choices=("debug", "info", "warning", "error", "critical"))
    add("-q", "--quiet", action="store_true", help="the same as --log_level error")
    return parser


def _split(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Cut argv after the script.

    argparse must not see the script's arguments: it drops a "--" and rejects abbreviations of our own flags there.
    It also takes a value that starts with a dash for a flag, so each value is joined to its flag.
    """
    with_value = [flag for action in parser._actions if action.nargs != 0 for flag in action.option_strings]
    ours = []
    rest = list(argv)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        if (flag := word.partition("=")[0]) in _REFUSED:
            parser.error(f"{flag} is refused: {_REFUSED[flag]}")
        if rest and any(flag.startswith(word) for flag in with_value):
            word += "=" + rest.pop(0)
        ours.append(word)
    return ours + rest[:1], rest[1:]


def parse_args(args: Sequence[str] | None = None) -> argparse.Namespace:
    """Read the command line of `deepspeed`. What follows the script's name becomes `user_args`.

    Args:
        args: By default they are this process's.
    """
    parser = _build_parser()
    ours, user_args = _split(parser, sys.argv[1:] if args is None else args)
    parsed = parser.parse_args(ours, argparse.Namespace(user_args=user_args))
    for first, second in _EXCLUSIVE:
        if getattr(parsed, first) and getattr(parsed, second):
            parser.error(f"--{first} and --{second} cannot be used together")
    if parsed.no_ssh and parsed.node_rank is None:
        parser.error("--no_ssh needs --node_rank, this node's place among the nodes, from 0")
    if parsed.node_rank and not parsed.no_ssh:
        parser.error("--node_rank needs --no_ssh; without it, one launcher starts the ranks of every node")
    if parsed.enable_each_rank_log == "None":  # Upstream's spelling of "off".
        parsed.enable_each_rank_log = None
    if parsed.quiet:
        parsed.log_level = "error"
    return parsed
