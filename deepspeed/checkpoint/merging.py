"""Joins the ranks' shares of a manifest along a binary tree.

A share is as large as the model has tensors, however many ranks it stands for, and no rank sees more than log2(ranks)
of them. So neither time nor memory grows with ranks times parameters.
"""

import json
import math
from collections.abc import Sequence

from pydantic import BaseModel

from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint import runs
from deepspeed.checkpoint.errors import CheckpointError, Peers, agree


class Share(BaseModel):
    """What some consecutive ranks have written."""

    parts: dict[int, schema.Part]
    files: dict[str, schema.File]
    model_files: dict[str, int]

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), separators=(",", ":")).encode()

    def add(self, message: bytes) -> None:
        """Take in the share of the ranks that follow."""
        other = Share.model_validate(json.loads(message))
        self.files |= other.files
        self.model_files |= other.model_files
        for index, part in other.parts.items():
            if index in self.parts:
                _merge(self.parts[index], part)
            else:
                self.parts[index] = part

    def finished_parts(self) -> list[schema.Part]:
        """Call this once the share is that of all ranks."""
        for part in self.parts.values():
            for name, parameter in (*part.parameters.items(), *part.unlisted.items()):
                if runs.covered(parameter.tensor.runs) != math.prod(parameter.tensor.shape):
                    raise _disagreement(name)
            for entry in part.optimizer.state.values() if part.optimizer else ():
                if entry.values is None:
                    entry.values = {}
                else:  # As a step count is, they are the same however the parameter is cut.
                    entry.holders = []
        return [self.parts[index] for index in sorted(self.parts)]


def collect(peers: Peers, order: Sequence[int], share: Share) -> None:
    """Collective. Complete the share of the first rank in `order` with all others."""
    position = order.index(peers.rank)
    failures: list[Exception] = []
    distance = 1
    while distance < len(order) and not peers.alone:
        if position % (2 * distance):
            peers.send(share.to_bytes(), order[position - distance])
            break
        if position + distance < len(order):
            message = peers.receive(order[position + distance])
            try:
                share.add(message)
            except Exception as error:  # The ranks further up wait for this one, so it must go on.
                failures.append(error)
        distance *= 2

    def report() -> None:
        if failures:
            raise failures[0]

    agree(peers, report)


def _disagreement(name: str) -> CheckpointError:
    return CheckpointError(f"The ranks of a data-parallel group disagree about the parameter {name}")


def _merge(whole: schema.Part, part: schema.Part) -> None:
    """The names are joined too, since only some ranks have each expert."""
    whole.keys = _union(whole.keys, part.keys)
    whole.excluded = _union(whole.excluded, part.excluded)
    whole.aliases |= part.aliases
    whole.ranks += part.ranks
    whole.lenders = _union(whole.lenders, part.lenders)
    _merge_tensors(whole.stored, part.stored)
    for known, more in (whole.parameters, part.parameters), (whole.unlisted, part.unlisted):
        for name, parameter in more.items():
            if name not in known:
                known[name] = parameter
            elif known[name].tensor.shape == parameter.tensor.shape:
                runs.extend(known[name].tensor.runs, parameter.tensor.runs)
            else:
                raise _disagreement(name)
    if whole.optimizer and part.optimizer:
        for group, other in zip(whole.optimizer.groups, part.optimizer.groups, strict=True):
            present = set(group.names)
            group.names += [name for name in other.names if name not in present]
        for name, state in part.optimizer.state.items():
            _merge_state(whole.optimizer.state.setdefault(name, schema.ParameterState()), state)


def _union(first: list, second: list) -> list:
    return first if first == second else list(dict.fromkeys([*first, *second]))


def _merge_state(entry: schema.ParameterState, other: schema.ParameterState) -> None:
    _merge_tensors(entry.elementwise, other.elementwise)
    if not entry.holders:
        entry.values = other.values
    elif other.holders and other.values != entry.values:
        entry.values = None
    runs.extend(entry.holders, other.holders)


def _merge_tensors(known: dict[str, schema.Tensor], more: dict[str, schema.Tensor]) -> None:
    for key, tensor in more.items():
        if key in known:
            runs.extend(known[key].runs, tensor.runs)
        else:
            known[key] = tensor
