"""The manifest: the one file that says what a checkpoint is. Replacing it commits a save.

A change that an older reader would misread needs a new VERSION, and every older version must stay readable.
It says which rank wrote which elements. Where they lie in that rank's file is in the file's own `Index`, so the
manifest grows with the ranks plus the tensors, and not with their product.
Fields typed `Any` hold what `values.encode` returns.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from deepspeed._utils.slices import Slice
from deepspeed.checkpoint.errors import CheckpointError, damaged
from deepspeed.checkpoint.filesystem import checksum
from deepspeed.checkpoint.runs import Run

FORMAT = "deepspeed-ranges"
VERSION = 2
MANIFEST = "manifest.json"
# The generation, which names one save, lets the files of several lie side by side while a tag is overwritten.
DATA_FILE = re.compile(r"(?:rank\d+|client\d+|stage|[\w-]+model_states)-gen([0-9a-f]+)\.(?:safetensors|pt)")

FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]  # A bare name cannot lead out of the folder.
Kind = Literal["trained", "frozen"]


def tensor_file(rank: int, generation: str) -> str:
    return f"rank{rank:05}-gen{generation}.safetensors"


def client_file(rank: int, generation: str) -> str:
    return f"client{rank:05}-gen{generation}.pt"


def stage_file(generation: str) -> str:
    return f"stage-gen{generation}.pt"


def staged_file(model_file: str, generation: str) -> str:
    """The name of a model file until its save has committed."""
    return f"{model_file.removesuffix('.pt')}-gen{generation}.pt"


class File(BaseModel):
    size: NonNegativeInt
    head: NonNegativeInt  # The leading bytes that `checksum` covers. Pieces and the index cover the rest.
    checksum: str
    index: tuple[NonNegativeInt, str] | None = None  # The length and checksum of the `Index`, which ends the file.


class Place(NamedTuple):
    """Where a piece lies in its file. The offset counts from the end of the head."""

    start: NonNegativeInt
    stop: NonNegativeInt
    offset: NonNegativeInt
    checksums: list[str]


class Piece(NamedTuple):
    """Version 1 lists every piece in the manifest. The offset counts from the start of the file."""

    start: NonNegativeInt
    stop: NonNegativeInt
    file: FileName
    offset: NonNegativeInt
    checksums: list[str]


class Tensor(BaseModel):
    shape: list[NonNegativeInt]
    dtype: str
    key: str = ""  # Under which the ranks' files have its pieces.
    runs: list[Run] = []
    pieces: list[Piece] = []  # Version 1 only.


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
    # Scalars that apply to the whole parameter. While shares are merged, None says that the ranges have more than that.
    values: dict[str, Any] | None = {}
    holders: list[Run] = []  # The ranks whose `Index` has a `RangeState` for it.
    ranges: list[RangeState] = []  # Version 1 only.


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


class Index(BaseModel):
    """What one rank's file holds."""

    places: dict[str, Place] = {}
    replica: Replica | None = None
    ranges: dict[str, RangeState] = {}  # By the parameter's name.
    stored: dict[str, Tensor] = {}  # The large tensors inside the values above.


class Rank(BaseModel):
    replica: NonNegativeInt  # The rank whose `Index` has it. In version 1, its position in the part's `replicas`.
    client: FileName


class Part(BaseModel):
    """What one data-parallel group holds. There are several only under model parallelism."""

    keys: list[str]  # The keys of the module's state dict, in order.
    parameters: dict[str, Parameter]
    aliases: dict[str, str]
    unlisted: dict[str, Parameter]  # Parameters that are trained, but are not in the state dict.
    excluded: list[str]
    remade: list[str] = []  # The frozen parameters that the program made after `initialize`.
    ranks: list[Rank]
    lenders: list[NonNegativeInt] = []  # The replicas that supply the keys that another lacks, such as an expert's.
    replicas: list[Replica] = []  # Version 1 only.
    optimizer: Optimizer | None
    scheduler: Any
    patterns: Any = None  # The `universal_checkpoint_info` in the client's state, which says how it split its tensors.
    stored: dict[str, Tensor]  # The large tensors inside encoded values, by a digest of their content.


class LoaderPosition(BaseModel):
    """Where the engine's loader stands, in terms that depend on neither the number of ranks nor the batch size."""

    epoch: int
    samples: NonNegativeInt  # All ranks together have used this many, from the start of the epoch's order.
    dataset_size: NonNegativeInt
    lead: NonNegativeInt  # The batches that the program took before its first step, or 0 if that is unknown.


class Manifest(BaseModel):
    version: int = Field(default=VERSION, exclude=True)  # It stands outside the content.
    generation: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]*$")] = ""
    writer: str
    stage: int
    node_local: bool
    counters: dict[str, int]
    config: Any
    stage_file: FileName
    files: dict[FileName, File]
    model_files: dict[FileName, NonNegativeInt] = {}  # The size of each file that is there for scripts alone.
    parts: list[Part]
    joinable: bool = False  # The parts differ only in their slices.
    stages: PositiveInt = 1  # A pipeline's stages. All have equally many parts, listed stage by stage.
    loader: LoaderPosition | None = None


def serialize(manifest: Manifest) -> bytes:
    return seal(json.dumps(manifest.model_dump(exclude_defaults=True), separators=(",", ":"), allow_nan=False).encode())


def seal(content: bytes) -> bytes:
    """One JSON object, whose first line has the checksum of all bytes after it."""
    rest = b'"content":' + content + b"}"
    return f'{{"format":"{FORMAT}","version":{VERSION},"checksum":"{checksum(rest)}",\n'.encode() + rest


def parse(data: bytes, path: Path) -> Manifest:
    try:
        document = json.loads(data)
        name = document["format"]
        version = document["version"]
        if name != FORMAT or version not in range(1, VERSION + 1):
            raise CheckpointError(
                f"{path} is version {version} of the format {name!r}, and this release reads up to version {VERSION} "
                f"of {FORMAT!r}. Unless the file is damaged, a later release wrote it: upgrade deepspeed"
            )
        if document["checksum"] != checksum(data.partition(b"\n")[2]):
            raise damaged(path, "it fails its checksum")
        return Manifest.model_validate({**document["content"], "version": version})
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"it is not a whole manifest ({type(error).__name__}: {error})") from None
