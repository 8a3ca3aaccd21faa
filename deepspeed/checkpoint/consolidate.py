"""A live engine's whole weights, gathered on one rank."""

import itertools
from pathlib import Path

import torch
import torch.distributed as dist

from deepspeed._comm import collectives as comm
from deepspeed._comm.experts import divided_experts, stacks
from deepspeed._comm.host import HostGroup, host_group
from deepspeed._comm.splits import splits
from deepspeed._comm.transport import as_bytes
from deepspeed._sharding import check_loaded, full_values, runs
from deepspeed._utils.logging import logger
from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint.errors import agree
from deepspeed.checkpoint.filesystem import make_folder
from deepspeed.checkpoint.folder import PathLike
from deepspeed.checkpoint.inventory import Inventory, LiveParameter
from deepspeed.checkpoint.stored import memory_of
from deepspeed.checkpoint.team import Team
from deepspeed.checkpoint.training_state import TrainingState
from deepspeed.checkpoint.values import bytes_as_tensor, is_dense, pickled, unpickled
from deepspeed.checkpoint.weights import write_state_dict

_GATHER_ELEMENTS = 1 << 25  # Whole on the device at a time, unless one parameter is larger.


def consolidated_state_dict(training: TrainingState, exclude_frozen_parameters: bool = False) -> dict | None:
    """Collective. The whole model on the first rank's CPU, in the training dtype; None on the other ranks.

    The keys are paths in the module tree. Clients whose `state_dict` lists only a head count on that for the rest.
    """
    return _whole_model(training, Team(training), exclude_frozen_parameters, by_tree=True)


def save_16bit_model(
    training: TrainingState,
    save_dir: PathLike,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    zero = training.config.zero_config
    team = Team(training)
    if zero.stage == 3 and not zero.gather_16bit_weights_on_model_save:
        if team.rank == 0:
            logger.warning("save_16bit_model wrote nothing: stage3_gather_16bit_weights_on_model_save is false")
        return False
    if team.width > 1 and not training.is_tensor_parallel and team.rank == 0:
        logger.warning("save_16bit_model writes only the tensors of the first model-parallel rank")
    # Below stage 3, clients expect the file to hold what the module's own `state_dict` gives.
    content = _whole_model(training, team, exclude_frozen_parameters, by_tree=zero.stage == 3)
    path = Path(save_dir, save_filename)

    def write() -> None:
        if content is not None:
            make_folder(path.parent)
            safetensors = path.suffix == ".safetensors"
            write_state_dict(_without_retied(content, training.module) if safetensors else content, path, safetensors)

    agree(team.peers, training.check_whole)
    agree(team.peers, write)
    return True


def _without_retied(content: dict, module: torch.nn.Module) -> dict:
    """Safetensors cannot share a tensor between names. Drop only those that `from_pretrained` will tie again."""
    declared = getattr(module, "get_expanded_tied_weights_keys", None)
    ties = declared(all_submodels=True) if declared else {}
    retied = {key for key, source in ties.items() if source not in ties and content.get(key) is content.get(source)}
    return {key: value for key, value in content.items() if key not in retied}


def _whole_model(training: TrainingState, team: Team, exclude_frozen: bool, by_tree: bool) -> dict | None:
    """The first rank adds other stages' layers and other ranks' experts to its own, an entry at a time."""
    brings = team.rank == 0 or (team.brings_names and team.part % team.width == 0)
    content = _consolidate(training, brings, exclude_frozen, by_tree)
    if team.stages > 1 or any(divided_experts(training.module)):
        for rank, has_entries in enumerate(team.peers.exchange(brings)):
            if has_entries and rank and team.rank == rank:
                _send_entries(content, team.peers)
            elif has_entries and rank and team.rank == 0:
                _receive_entries(content, team.peers, rank)
    return content if team.rank == 0 else None


def _send_entries(content: dict, peers: HostGroup) -> None:
    """Only the names use the host channel. The values go over the ranks' own network, which is made for such sizes."""
    payloads = {}
    offer = {}
    for key, value in content.items():
        is_tensor = isinstance(value, torch.Tensor) and is_dense(value)
        payloads[key] = value if is_tensor else bytes_as_tensor(pickled(value))
        offer[key] = (list(payloads[key].shape), payloads[key].dtype, is_tensor)
    peers.send(offer, 0)
    for key in peers.receive(0):
        if payloads[key].numel():
            comm.send(payloads[key].reshape(-1).view(torch.uint8).to(_wire()), 0)


def _receive_entries(content: dict, peers: HostGroup, sender: int) -> None:
    wanted = {key: entry for key, entry in peers.receive(sender).items() if key not in content}
    peers.send(list(wanted), sender)
    for key, (shape, dtype, is_tensor) in wanted.items():
        received = torch.empty(shape, dtype=dtype, device=_wire())
        if received.numel():
            comm.recv(received.view(-1).view(torch.uint8), sender)
        content[key] = received.cpu() if is_tensor else unpickled(bytes(memory_of(received.cpu())))


def _wire() -> str:
    """NCCL sends only tensors that are on the device, and gloo only those on the host."""
    return get_accelerator().current_device_name() if "nccl" in dist.get_backend_config() else "cpu"


def _consolidate(training: TrainingState, receives: bool, exclude_frozen: bool, by_tree: bool) -> dict:
    training.sharding.flush("save_16bit_model() or a consolidated state dict")
    inventory = Inventory(training.module, by_tree)
    excluded = inventory.frozen_keys() if exclude_frozen else set()
    wanted = [each for each in inventory.parameters if each.name not in excluded]
    check_loaded([each.record for each in wanted if each.record])
    entries = {key: value for key, value in inventory.extra.items() if key not in excluded}
    for batch in runs(((each, each.numel) for each in wanted), _GATHER_ELEMENTS):
        for each, values in zip(batch, full_values([each.param for each in batch]), strict=True):
            if each.param in stacks:
                values = joined_stack(values, each, receives)
            elif split := splits.get(each.param):
                values = split.join(values)
            if receives:
                entries |= dict.fromkeys(each.keys, _host_copy(values))
    if not receives:
        return {}
    entries |= {key: _host_copy(buffer) for key, buffer in inventory.buffers.items()}
    result = inventory.as_state_dict(entries)
    if hasattr(inventory.whole_entries, "_metadata"):
        result._metadata = inventory.whole_entries._metadata
    return result


def joined_stack(own: torch.Tensor, parameter: LiveParameter, receives: bool) -> torch.Tensor:
    """Collective in a row of experts. A rank that `receives` gets the whole stack on the host, and any other `own`.

    The runs come one at a time, so no device needs room for all experts.
    """
    row = host_group(stacks[parameter.param].parallel)
    result = own
    for receiver in itertools.compress(range(row.size), row.exchange(receives)):
        if receiver != row.rank:
            comm.send(as_bytes(own.to(_wire()).contiguous()), row.ranks[receiver])
            continue
        whole = torch.empty(row.size, *own.shape, dtype=own.dtype, device="cpu")
        run = torch.empty_like(whole[0], device=_wire())
        for position in range(row.size):
            if position != receiver:
                comm.recv(as_bytes(run), row.ranks[position])
            whole[position] = own if position == receiver else run
        result = whole.view(parameter.saved_shape)
    return result


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
