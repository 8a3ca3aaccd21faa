"""Reads a config from wherever it is: a dict, a JSON or Hjson file, or base64 text."""

import base64
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import hjson

from .base import DeepSpeedConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 50

# Each pattern matches strings first, so that nothing inside one is touched.
_STRING = r'("(?:\\.|[^"\\\n])*"?)'
_COMMENT = re.compile(_STRING + r"|(?:#|//).*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[]}])")
# Hjson takes Python's `False,` or `.5,` for a string, comma and all, and an optimizer would take that string for true.
_BARE_VALUE = re.compile(r"(True|False|[-+]?[\d.][\d_.eE+-]*)[\s,]*(?:(?:#|//).*)?")


def read_config(config: Any) -> Any:
    """The mapping that `config` stands for; a mapping is returned itself."""
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, (str, bytes, os.PathLike)):
        raise DeepSpeedConfigError(f"The config must be a dict or the path of a file, not {type(config).__name__}")
    path = os.fsdecode(config)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        if decoded := _from_base64(path):
            return _parse(decoded, "The base64 config")
        reason = getattr(error, "strerror", None) or error
        raise DeepSpeedConfigError(f"Cannot read the config file {path[:300]!r}: {reason}") from None
    return _parse(content, f"Config file {path}")


def _from_base64(text: str) -> bytes | None:
    try:
        content = base64.b64decode("".join(text.split()), altchars=b"-_", validate=True)
        return content if ":" in content.decode() else None  # A mistyped path can be valid base64 by chance.
    except ValueError:
        return None


def _parse(content: bytes, source: str) -> dict[str, Any]:
    try:
        if len(content) > MAX_BYTES:
            raise DeepSpeedConfigError("is larger than 1 MB, which no config is")
        config = _loads(_decode(content))
        if not isinstance(config, dict):
            raise DeepSpeedConfigError(f"must hold one object, {{...}}, not {config!r:.60}")
        _check(config, ())
    except DeepSpeedConfigError as error:
        raise DeepSpeedConfigError(f"{source} {error}") from None
    except RecursionError:
        raise DeepSpeedConfigError(f"{source} is nested deeper than {MAX_DEPTH} levels") from None
    return config


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)
    try:
        # As with file names, stray bytes are kept as they are: most stand in comments saved in a Windows code page.
        text = content.decode(encoding, "surrogateescape")
    except UnicodeDecodeError as error:
        raise DeepSpeedConfigError(f"is not valid {encoding}: {error.reason} at byte {error.start}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Twice:
    """Stands for the value of a repeated key until `_check`, which knows the whole path, comes by."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        result[key] = _Twice if key in result and not key.startswith("_") else value
    return result


def _hjson_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    def bare(value: Any) -> Any:
        found = isinstance(value, str) and _BARE_VALUE.fullmatch(value.strip())
        return found[1] if found else value

    return _object([(key, bare(value)) for key, value in pairs])


def _blank(pattern: re.Pattern[str], text: str) -> str:
    """Put spaces in place of what the pattern finds, so that lines and columns stay."""
    return pattern.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)


def _loads(text: str) -> Any:
    # JSON comes first: Hjson takes Infinity, or a slip, with the rest of its line for a string, and trips much later.
    plain = _blank(_TRAILING_COMMA, _blank(_COMMENT, text))
    if not plain.strip():
        raise DeepSpeedConfigError("is empty")
    try:
        return json.loads(plain, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        fault = error
    except ValueError:
        raise DeepSpeedConfigError("has a number with too many digits") from None
    try:
        return hjson.loads(text, object_pairs_hook=_hjson_object)
    except hjson.HjsonDecodeError as error:
        if not re.match(r'\s*{\s*"', plain):  # Unquoted keys: it was meant as Hjson.
            fault = error
    except (IndexError, ValueError, OverflowError):  # hjson's own slips give no position.
        pass
    reason = fault.msg.replace(" %r", "").removesuffix(" at")
    raise DeepSpeedConfigError(f"has a syntax error at line {fault.lineno}, column {fault.colno}: {reason}")


def _check(value: Any, path: tuple[Any, ...]) -> None:
    if value is _Twice:
        raise DeepSpeedConfigError(f"has a duplicate key: {'.'.join(map(str, path))}")
    if isinstance(value, (dict, list)):
        if len(path) >= MAX_DEPTH:
            raise RecursionError
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check(item, (*path, key))
