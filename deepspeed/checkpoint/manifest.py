"""The manifest: the one file that says what a checkpoint is. Replacing it commits a save.

A change that an older reader would misread needs a new VERSION, and every older version must stay readable.
Fields typed `Any` hold what `values.encode` returns.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from deepspeed._utils.slices import Slice
from deepspeed.checkpoint.errors import CheckpointError, damaged
from deepspeed.checkpoint.stored import checksum

FORMAT = "deepspeed-ranges"
VERSION = 1
MANIFEST = "manifest.json"
# The generation in the name lets the files of two saves lie side by side while a tag is overwritten.
DATA_FILE = re.compile(r"(?:rank\d+|client\d+|stage)-gen(\d+)\.(?:safetensors|pt)")

FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]  # A bare name cannot lead out of the folder.
Kind = Literal["trained", "frozen"]


def tensor_file(rank: int, generation: int) -> str:
    return f"rank{rank:05}-gen{generation}.safetensors"


def client_file(rank: int, generation: int) -> str:
    return f"client{rank:05}-gen{generation}.pt"


def stage_file(generation: int) -> str:
    return f"stage-gen{generation}.pt"


class File(BaseModel):
    size: NonNegativeInt
    head: NonNegativeInt  # The leading bytes that `checksum` covers. Pieces cover the rest.
    checksum: str


class Piece(NamedTuple):
    start: NonNegativeInt
    stop: NonNegativeInt
    file: FileName
    offset: NonNegativeInt
    checksums: list[str]


class Tensor(BaseModel):
    shape: list[NonNegativeInt]
    dtype: str
    pieces: list[Piece] = []


class Parameter(BaseModel):
    kind: Kind
    dtype: str  # The dtype in the module. `tensor` holds the master weights if there are any.
    tensor: Tensor
    slice: Slice | None = None  # Where it lies in the whole parameter, if tensor parallelism has split that.


class RangeState(NamedTuple):
    """Optimizer state that means something only to a rank that owns exactly these elements."""

    start: NonNegativeInt
    stop: NonNegativeInt
    values: dict[str, Any]


class ParameterState(BaseModel):
    elementwise: dict[str, Tensor] = {}  # State that has the parameter's shape, and is sharded with it.
    values: dict[str, Any] = {}  # Scalars that apply to the whole parameter.
    ranges: list[RangeState] = []


class Group(BaseModel):
    names: list[str]
    options: Any


class Optimizer(BaseModel):
    type: str
    groups: list[Group]
    state: dict[str, ParameterState]
    values: Any  # Entries of `optimizer.state` that belong to no parameter.
    scaler: Any
    extra: Any = {}  # What its `state_dict()` has beside `state` and `param_groups`.


class Replica(BaseModel):
    """The module's state that is not parameters, in which data-parallel ranks may differ."""

    buffers: dict[str, Tensor]
    extra: dict[str, Any]


class Rank(BaseModel):
    replica: NonNegativeInt
    client: FileName


class Part(BaseModel):
    """What one data-parallel group holds. There are several only under model parallelism."""

    keys: list[str]  # The keys of the module's state dict, in order.
    parameters: dict[str, Parameter]
    aliases: dict[str, str]
    unlisted: dict[str, Parameter]  # Parameters that are trained, but are not in the state dict.
    excluded: list[str]
    replicas: list[Replica]
    ranks: list[Rank]
    optimizer: Optimizer | None
    scheduler: Any
    stored: dict[str, Tensor]  # The large tensors inside encoded values, by a digest of their content.


class LoaderPosition(BaseModel):
    """Where the engine's loader stands, in terms that depend on neither the number of ranks nor the batch size."""

    epoch: int
    samples: NonNegativeInt  # All ranks together have used this many, from the start of the epoch's order.
    dataset_size: NonNegativeInt
    lead: NonNegativeInt  # The batches that the program took before its first step, or 0 if that is unknown.


class Manifest(BaseModel):
    writer: str
    stage: int
    node_local: bool
    counters: dict[str, int]
    config: Any
    stage_file: FileName
    files: dict[FileName, File]
    parts: list[Part]
    joinable: bool = False  # The parts differ only in their slices.
    stages: PositiveInt = 1  # A pipeline's stages. All have equally many parts, listed stage by stage.
    loader: LoaderPosition | None = None


def serialize(manifest: Manifest) -> bytes:
    return seal(json.dumps(manifest.model_dump(), separators=(",", ":"), allow_nan=False).encode())


def seal(content: bytes) -> bytes:
    """One JSON object, whose first line has the checksum of all bytes after it."""
    rest = b'"content":' + content + b"}"
    return f'{{"format":"{FORMAT}","version":{VERSION},"checksum":"{checksum(rest)}",\n'.encode() + rest


def parse(data: bytes, path: Path) -> Manifest:
    try:
        document = json.loads(data)
        name = document["format"]
        version = document["version"]
        if (name, version) != (FORMAT, VERSION):
            raise CheckpointError(
                f"{path} is version {version} of the format {name!r}, and this release reads version {VERSION} "
                f"of {FORMAT!r}. Unless the file is damaged, a later release wrote it: upgrade deepspeed"
            )
        if document["checksum"] != checksum(data.partition(b"\n")[2]):
            raise damaged(path, "it fails its checksum")
        return Manifest.model_validate(document["content"])
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"it is not a whole manifest ({type(error).__name__}: {error})") from None
