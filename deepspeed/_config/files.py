"""Reads a config from wherever it is: a dict, a JSON or Hjson file, or base64 text."""

import base64
import io
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import hjson
import hjson.decoder

from .base import DeepSpeedConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 50

# A number, a constant of JSON, or Python's spelling of either, with the blanks around it.
# Those include the no-break spaces that come with text from a web page.
_LITERAL = re.compile(r"[^\S\n]*([Tt]rue|[Ff]alse|null|NaN|-?Infinity|[-+]?[\d.][\d_.eE+-]*)[^\S\n]*")
_END_OF_VALUE = re.compile(r"[,\]}#\n]|//|/\*|\Z")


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
        config = _as_dicts(_Decoder().read(_decode(content)), ())
        if not isinstance(config, dict):
            raise DeepSpeedConfigError(f"must hold one object, {{...}}, not {config!r:.60}")
    except DeepSpeedConfigError as error:
        raise DeepSpeedConfigError(f"{source} {error}") from None
    except RecursionError:
        raise DeepSpeedConfigError(f"{source} is nested deeper than {MAX_DEPTH} levels") from None
    return config


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)
    try:
        # Stray bytes are kept as they are, as in file names. Most stand in comments saved in a Windows code page.
        return io.TextIOWrapper(io.BytesIO(content), encoding, errors="surrogateescape").read()
    except UnicodeError as error:
        raise DeepSpeedConfigError(f"is not valid {encoding}: {error}") from None


class _Decoder(hjson.HjsonDecoder):
    """Hjson, which includes JSON, comments and trailing commas. An object becomes a tuple of its keys and values.

    Only unquoted values are read differently. Left alone, hjson turns 1.0 into an integer, and takes `Infinity`,
    `False` or `.5` for a string that runs to the end of the line. An optimizer would take "False," for true.
    """

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=tuple)
        self.parse_tfnns = _Decoder._unquoted_value
        self.scan_once, self.scan_object_once = hjson.decoder.make_scanner(self)
        self._first_unquoted_string: tuple[str, int] | None = None  # What JSON would object to, and where.

    def read(self, text: str) -> Any:
        try:
            value = self.decode(text)
        except hjson.HjsonDecodeError as error:
            raise self._syntax_error(text, error) from None
        except IndexError:
            raise DeepSpeedConfigError("ends inside a comment or a string") from None
        except ValueError:
            raise DeepSpeedConfigError("has a number with too many digits") from None
        if value == {}:  # A real object would be a tuple.
            raise DeepSpeedConfigError("is empty")
        return value

    def _unquoted_value(self, text: str, start: int) -> tuple[Any, int]:
        """Returns the value at `start`, and the position after it."""
        literal = _LITERAL.match(text, start)
        if literal and _END_OF_VALUE.match(text, literal.end()):
            try:
                return json.loads(literal[1]), literal.end()
            except json.JSONDecodeError:
                return literal[1], literal.end()  # The config's types convert a string such as "False" or ".5".
        if self._first_unquoted_string is None:
            fault = ("Expecting ',' delimiter", literal.end()) if literal else ("Expecting value", start)
            self._first_unquoted_string = fault
        return hjson.decoder.scantfnns(self, text, start)

    def _syntax_error(self, text: str, error: hjson.HjsonDecodeError) -> DeepSpeedConfigError:
        # In a file that was meant as JSON, an unquoted string is a typo that has swallowed the rest of its line.
        # hjson fails only later, so the string is the place to report.
        if self._first_unquoted_string and re.search(r'"\s*:', text):
            reason, position = self._first_unquoted_string
            error = hjson.HjsonDecodeError(reason, text, position)
        elif error.msg.startswith("Invalid control character"):
            # This is usually the line break after a missing quote. hjson points past it, at the next line.
            error = hjson.HjsonDecodeError(error.msg, text, error.pos - 1)
        reason = error.msg.replace(" %r", "").removesuffix(" at")
        return DeepSpeedConfigError(f"has a syntax error at line {error.lineno}, column {error.colno}: {reason}")


def _as_dicts(value: Any, path: tuple[Any, ...]) -> Any:
    """Turn the decoder's tuples into dicts. A key may be repeated only if it is a remark, which starts with "_"."""
    if not isinstance(value, (tuple, list)):
        return value
    if len(path) >= MAX_DEPTH:
        raise RecursionError
    if isinstance(value, list):
        return [_as_dicts(item, (*path, index)) for index, item in enumerate(value)]
    result = {}
    for key, item in value:
        if key in result and not key.startswith("_"):
            raise DeepSpeedConfigError(f"has a duplicate key: {'.'.join(map(str, (*path, key)))}")
        result[key] = _as_dicts(item, (*path, key))
    return result
