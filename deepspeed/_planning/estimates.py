"""The memory that a model's weights, gradients and Adam state take, by stage and offload: pure arithmetic."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from deepspeed._config.zero import DeepSpeedZeroConfig
from deepspeed._sharding import STAGES, Placement, shape_of
from deepspeed.ops.moments import BLOCK

# The bytes for each element.
_FP32 = 4
_HALF = 2
_DEFAULTS = DeepSpeedZeroConfig()


class Form(NamedTuple):
    """How masters and Adam's moments are held (docs/lean-state.md)."""

    narrow_masters: bool = False
    moment_bits: int = 32

    def nbytes(self, itemsize: int) -> float:
        """Those of a master and two moments. Weights in fp32 are their own masters, as lean ones are."""
        masters = 0 if self.narrow_masters or itemsize >= _FP32 else _FP32
        scales = 1 / BLOCK if self.moment_bits == 8 else 0
        return masters + 2 * (self.moment_bits / 8 + scales)


# By the names that users give them. Each is leaner than the one before.
FORMS = {"fp32": Form(), "masters": Form(True), "16bit": Form(True, 16), "8bit": Form(True, 8)}


@dataclass(frozen=True)
class Choice:
    """A stage, the devices of `offload_optimizer` and `offload_param`, the form of the state, and `shard_size`."""

    stage: int
    optimizer: str = "none"
    params: str = "none"
    form: Form = Form()
    shard_size: int = 0


@dataclass(frozen=True)
class Counts:
    """In elements. The `small` ones are those among them that stage 3 keeps whole."""

    trained: int
    frozen: int = 0
    small_trained: int = 0
    small_frozen: int = 0
    largest_layer: int = 0

    @classmethod
    def of(cls, model: nn.Module) -> "Counts":
        """The model may be on the meta device, or sharded already."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        layers = (sum(shape_of(p).numel() for p in module.parameters(recurse=False)) for module in model.modules())
        return replace(cls.of_parameters(model.parameters()), largest_layer=max(layers))

    @classmethod
    def of_parameters(cls, params: Iterable[Tensor]) -> "Counts":
        """These have no layers."""
        sizes = [(shape_of(param).numel(), param.requires_grad) for param in params]
        trained = [size for size, is_trained in sizes if is_trained]
        frozen = [size for size, is_trained in sizes if not is_trained]
        small = (sum(n for n in sizes if n <= _DEFAULTS.param_persistence_threshold) for sizes in (trained, frozen))
        return cls(sum(trained), sum(frozen), next(small), next(small))

    @property
    def total(self) -> int:
        """The trained and the frozen ones."""
        return self.trained + self.frozen


class Memory(NamedTuple):
    """Bytes of one rank."""

    device: int
    host: int
    disk: int


def model_states(counts: Counts, choice: Choice, ranks: int, itemsize: int = _HALF) -> Memory:
    """What a rank holds after a backward, apart from padding. `itemsize` is that of the weights."""
    held = dict.fromkeys(("none", "cpu", "nvme"), 0.0)
    ranks = choice.shard_size or ranks
    stage = STAGES[choice.stage]
    owned = counts.trained / (ranks if stage.optimizer is Placement.SHARDED else 1)
    whole = counts.small_trained + counts.small_frozen if stage.weights is Placement.SHARDED else counts.total
    held["none"] += itemsize * whole
    held[choice.params] += itemsize * (counts.total - whole) / ranks
    held[choice.optimizer] += owned * choice.form.nbytes(itemsize)
    if choice.optimizer == "none":
        held["none"] += itemsize * owned
    else:  # The host has the gradients, and a copy of each owned weight that lies on the device.
        copies = owned if choice.params == "none" else counts.small_trained / ranks
        held["cpu"] += itemsize * (owned + copies)
    return Memory(*map(math.ceil, held.values()))


def _number(name: str, value: Any, least: int, whole: bool = True) -> Any:
    """Counts are often written as 7e9, or as 8.03 * 1e9, which is not quite whole."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (math.isfinite(value) and float(value) >= least) or (whole and not math.isclose(value, round(value))):
        raise ValueError(f"{name} must be a {'whole ' if whole else ''}number of at least {least}, not {value!r}")
    return round(value) if whole else value


def _form(name: str) -> Form:
    if name not in FORMS:
        raise ValueError(f"optimizer_state must be one of {', '.join(map(repr, FORMS))}, not {name!r}")
    return FORMS[name]


def _cold(total_params: float, largest_layer_params: float = 0) -> Counts:
    total = _number("total_params", total_params, 0)
    largest = _number("largest_layer_params", largest_layer_params, 0)
    if largest > total:
        raise ValueError(f"largest_layer_params ({largest:,}) exceeds total_params ({total:,})")
    return Counts(total, largest_layer=largest)


def _needs(counts: Counts, choice: Choice, init: bool, gpus: int, nodes: int, factor: float) -> tuple[int, int, int]:
    """Bytes of a node's host, of a GPU, and the largest layer's part of the latter."""
    gpus = _number("num_gpus_per_node", gpus, 1)
    ranks = gpus * _number("num_nodes", nodes, 1)
    device, host, _ = model_states(counts, choice, ranks)
    # In use, a layer has its gathered weights, its gradient, and the bucket into which that moves.
    layer = 3 * _HALF * counts.largest_layer if choice.stage == 3 else 0
    # The model is born in fp32: whole on each rank's host, or under zero.Init in shards, where they will stay.
    built = math.ceil(_FP32 * counts.total / (ranks if init else 1))
    if init and choice.params == "none":
        device = max(device, built)
    else:
        host = max(host, built)
    return int(host * gpus * _number("additional_buffer_factor", factor, 1, whole=False)), device + layer, layer


def _show(counts: Counts, rows: list[tuple[Choice, bool]], gpus: int, nodes: int, factor: float, state: str) -> None:
    figures = [_needs(counts, replace(choice, form=_form(state)), init, gpus, nodes, factor) for choice, init in rows]
    stage = rows[0][0].stage
    frozen = f" ({counts.frozen / 1e6:,.1f}M frozen)" if counts.frozen else ""
    layer = f", {counts.largest_layer / 1e6:,.1f}M in the largest layer" if stage == 3 else ""
    lean = "" if state == "fp32" else f" and optimizer_state={state!r}"
    print(f"ZeRO stage {stage} with Adam in 16 bits{lean}, on {nodes} node(s) of {gpus} GPU(s)")
    print(f"{counts.total / 1e6:,.1f}M parameters{frozen}{layer}")
    print("   Each host |     Each GPU | Settings")
    for (choice, init), (host, device, _) in zip(rows, figures, strict=True):
        more = f", offload_param={choice.params}, zero_init={init:d}" if stage == 3 else ""
        print(f"{host / 2**30:8.2f} GiB | {device / 2**30:8.2f} GiB | offload_optimizer={choice.optimizer}{more}")
    passing = min(counts.trained, 2 * _DEFAULTS.reduce_bucket_size)
    passing += min(counts.total, _DEFAULTS.max_live_parameters) if stage == 3 else 0
    print(
        f"Buffers of the default sizes add about {_HALF * passing / 2**30:.2f} GiB to each GPU, and activations more."
    )
    print("The ds_plan command counts both.")


_STAGE_2 = [(Choice(2, "cpu"), False), (Choice(2), False)]
_STAGE_3 = [(each, init) for each in (Choice(3, "cpu", "cpu"), Choice(3, "cpu"), Choice(3)) for init in (True, False)]


def estimate_zero2_model_states_mem_needs(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    additional_buffer_factor: float = 1.5,
    *,
    optimizer_state: str = "fp32",
) -> tuple[int, int]:
    """The bytes that stage 2 keeps on each node's host, and on each GPU.

    Args:
        total_params: The number of elements in all parameters.
        num_gpus_per_node: The number of GPUs in each node.
        num_nodes: The number of nodes.
        cpu_offload: Whether the optimizer is offloaded to the host.
        additional_buffer_factor: A margin, by which the host's figure is multiplied.
        optimizer_state: "fp32"; "masters" for masters in 16 bits; "16bit" or "8bit" for such moments as well.
    """
    choice = Choice(2, "cpu" if cpu_offload else "none", form=_form(optimizer_state))
    return _needs(_cold(total_params), choice, False, num_gpus_per_node, num_nodes, additional_buffer_factor)[:2]


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
    *,
    optimizer_state: str = "fp32",
) -> None:
    """Print what stage 2 keeps for a model of some size, with and without offload.

    Args:
        total_params: The number of elements in all parameters.
        num_gpus_per_node: The number of GPUs in each node.
        num_nodes: The number of nodes.
        additional_buffer_factor: A margin, by which the host's figure is multiplied.
        optimizer_state: "fp32"; "masters" for masters in 16 bits; "16bit" or "8bit" for such moments as well.
    """
    _show(_cold(total_params), _STAGE_2, num_gpus_per_node, num_nodes, additional_buffer_factor, optimizer_state)


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
    *,
    optimizer_state: str = "fp32",
) -> None:
    """Print what stage 2 keeps for a model, with and without offload.

    Args:
        model: It may be on the meta device. Its frozen parameters need no gradients and no state.
        num_gpus_per_node: The number of GPUs in each node.
        num_nodes: The number of nodes.
        additional_buffer_factor: A margin, by which the host's figure is multiplied.
        optimizer_state: "fp32"; "masters" for masters in 16 bits; "16bit" or "8bit" for such moments as well.
    """
    _show(Counts.of(model), _STAGE_2, num_gpus_per_node, num_nodes, additional_buffer_factor, optimizer_state)


def estimate_zero3_model_states_mem_needs(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    cpu_offload_params: bool = True,
    zero_init: bool = True,
    additional_buffer_factor: float = 1.5,
    *,
    optimizer_state: str = "fp32",
) -> tuple[int, int, int]:
    """The bytes that stage 3 keeps on each node's host and on each GPU, and the largest layer's part of the latter.

    Args:
        total_params: The number of elements in all parameters.
        largest_layer_params: The number of elements in the largest layer's parameters.
        num_gpus_per_node: The number of GPUs in each node.
        num_nodes: The number of nodes.
        cpu_offload: Whether the optimizer is offloaded to the host.
        cpu_offload_params: Whether parameters are too. As upstream, it counts only with `cpu_offload`.
        zero_init: Whether the model is built under `zero.Init`.
        additional_buffer_factor: A margin, by which the host's figure is multiplied.
        optimizer_state: "fp32"; "masters" for masters in 16 bits; "16bit" or "8bit" for such moments as well.
    """
    choice = Choice(3, "cpu", "cpu" if cpu_offload_params else "none") if cpu_offload else Choice(3)
    choice = replace(choice, form=_form(optimizer_state))
    counts = _cold(total_params, largest_layer_params)
    return _needs(counts, choice, zero_init, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
    *,
    optimizer_state: str = "fp32",
) -> None:
    """Print what stage 3 keeps for a model of some size, for each kind of offload, with and without `zero.Init`.

    Args:
        total_params: The number of elements in all parameters.
        largest_layer_params: The number of elements in the largest layer's parameters.
        num_gpus_per_node: The number of GPUs in each node.
        num_nodes: The number of nodes.
        additional_buffer_factor: A margin, by which the host's figure is multiplied.
        optimizer_state: "fp32"; "masters" for masters in 16 bits; "16bit" or "8bit" for such moments as well.
    """
    counts = _cold(total_params, largest_layer_params)
    _show(counts, _STAGE_3, num_gpus_per_node, num_nodes, additional_buffer_factor, optimizer_state)


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
    *,
    optimizer_state: str = "fp32",
) -> None:
    """Print what stage 3 keeps for a model, for each kind of offload, with and without `zero.Init`.

    Args:
        model: It may be on the meta device. Its frozen parameters need no gradients and no state.
        num_gpus_per_node: The number of GPUs in each node.
        num_nodes: The number of nodes.
        additional_buffer_factor: A margin, by which the host's figure is multiplied.
        optimizer_state: "fp32"; "masters" for masters in 16 bits; "16bit" or "8bit" for such moments as well.
    """
    _show(Counts.of(model), _STAGE_3, num_gpus_per_node, num_nodes, additional_buffer_factor, optimizer_state)
