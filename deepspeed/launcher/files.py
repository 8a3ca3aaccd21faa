"""Reads the two files that people write for the launcher: the hostfile and .deepspeed_env."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import LaunchError

# A host never starts with a dash, which ssh would read as an option.
_HOST_LINE = re.compile(r"(\w[\w.:@%-]*)\s+slots\s*=\s*([0-9]{1,6})(?:\s+max[-_]slots\s*=\s*[0-9]+)?", re.IGNORECASE)
_ENV_LINE = re.compile(r"(?:export\s+)?([^\s=\0]+)\s*=([^\0]*)")
_QUOTED = re.compile(r"""(?:"([^"]*)"|'([^']*)')(?:\s+#.*)?""")


def _lines(path: str) -> Iterator[tuple[str, str]]:
    """Each line that is neither blank nor a comment, with its place for error messages."""
    try:
        data = Path(path).read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = data.decode("utf-16")
        else:
            text = data.decode("utf-8", "surrogateescape")  # A value in another encoding passes byte for byte.
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"cannot read {path}: {error}") from None
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = line.lstrip("\ufeff").strip()
        if line and not line.startswith("#"):
            yield f"{path}, line {number}", line


def read_hostfile(path: str) -> dict[str, int]:
    """The number of slots of each host, in the file's order."""
    hosts: dict[str, int] = {}
    for place, line in _lines(path):
        match = _HOST_LINE.fullmatch(line.partition("#")[0].strip())
        if not match:
            raise LaunchError(f"{place}: expected 'HOST slots=N', found {line[:200]!r}")
        if match[1] in hosts:
            raise LaunchError(f"{place}: {match[1]} is listed twice")
        hosts[match[1]] = int(match[2])
    if not any(hosts.values()):
        raise LaunchError(f"{path} lists no slots; write one 'HOST slots=N' a line")
    return {host: slots for host, slots in hosts.items() if slots}


def read_environment_file(path: str) -> dict[str, str]:
    """The file's variables. Nothing is expanded, and the last value wins, since Accelerate appends on every run."""
    variables = {}
    for place, line in _lines(path):
        match = _ENV_LINE.fullmatch(line)
        if not match:  # The line may hold a secret, so it is not quoted.
            raise LaunchError(f"{place}: expected NAME=VALUE")
        if quoted := _QUOTED.fullmatch(match[2].strip()):
            variables[match[1]] = quoted[1] or quoted[2] or ""
        else:
            variables[match[1]] = re.split(r"\s#\s", match[2])[0].strip()
    return variables
