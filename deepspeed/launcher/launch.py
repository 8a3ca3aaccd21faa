"""Start one node's ranks, from the command line that upstream's runner gives each node.

This is `deepspeed --no_ssh`, with the nodes in `--world_info` in place of a hostfile.
"""

import argparse
import base64
import json
import sys
import tempfile

from . import runner
from .arguments import DEFAULT_PORT

_SWITCHES = ("module", "no_python", "no_local_rank", "bind_cores_to_rank")
_VALUES = ("enable_each_rank_log", "bind_core_list", "log_level")


def _world(text: str) -> dict[str, list[int]]:
    try:
        world = {
            host: [int(slot) for slot in slots] for host, slots in json.loads(base64.urlsafe_b64decode(text)).items()
        }
    except (ValueError, TypeError, AttributeError):
        world = {}
    if not world or not all(world.values()):
        raise argparse.ArgumentTypeError('must be base64 of JSON such as {"node1": [0, 1], "node2": [0, 1]}')
    return world


def parse_args() -> argparse.Namespace:
    """Read this process's command line."""
    parser = argparse.ArgumentParser(prog="python -m deepspeed.launcher.launch", description=__doc__)
    parser.add_argument("--world_info", type=_world, required=True, help="the slots of each host: JSON, in base64")
    parser.add_argument("--node_rank", type=int, default=0, help="this node's place among those hosts")
    parser.add_argument("--master_addr", default="127.0.0.1", help="where the ranks reach rank 0")
    parser.add_argument("--master_port", type=int, default=DEFAULT_PORT, help="rank 0's port")
    parser.add_argument("--save_pid", type=int, default=0, help="unless 0, keep the process id in /tmp/PID.deepspeed")
    for name in _SWITCHES:
        parser.add_argument(f"--{name}", action="store_true", help="as for the deepspeed command")
    for name in _VALUES:
        parser.add_argument(f"--{name}", help="as for the deepspeed command")
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    return parser.parse_args()


def main() -> int:
    """Run this node's ranks to their end."""
    args = parse_args()
    given = vars(args)
    flags = [f"--{name}" for name in (*_SWITCHES, "save_pid") if given[name]]
    flags += [f"--{name}={given[name]}" for name in (*_VALUES, "master_addr", "master_port") if given[name]]
    slots = "@".join(f"{host}:{','.join(map(str, each))}" for host, each in args.world_info.items())
    with tempfile.NamedTemporaryFile("w", prefix="hostfile") as hostfile:
        hostfile.writelines(f"{host} slots={max(each) + 1}\n" for host, each in args.world_info.items())
        hostfile.flush()
        place = ["--no_ssh", f"--node_rank={args.node_rank}", f"--hostfile={hostfile.name}", f"--include={slots}"]
        return runner.main([*place, *flags, args.training_script, *args.training_script_args])


if __name__ == "__main__":
    sys.exit(main())
