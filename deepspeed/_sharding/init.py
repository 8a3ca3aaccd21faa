"""`zero.Init`, which shards a model while it is built."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from deepspeed._comm.experts import ExpertList
from deepspeed._comm.grid import Grid
from deepspeed._comm.startup import init_distributed, select_device
from deepspeed._config.training import parse_config
from deepspeed._utils.fp32_names import is_castable, kept_in_fp32
from deepspeed._utils.torch_internals import is_wrapper_subclass

from . import torch_patches, transformers_patch
from .coordinator import coordinator_for
from .copies import cut_copies_alike
from .lone_reads import offer_shards
from .mesh import Mesh
from .module_hooks import accept_full_weights
from .offload.placement import Offload
from .parameter import ShardedParameter, State, record_of
from .subclasses import refuse_wrapping_shards
from .tables import Tables, cast_tables


class Init(contextlib.ContextDecorator):
    """Shard each parameter soon after it is made, so that no rank ever holds the whole model.

    It is a `with` block or a decorator, which every rank enters. Parameters end with the values that the group's first
    rank gave them.

    Args:
        module: A model that exists already, which is sharded at once.
        data_parallel_group: The ranks that share each parameter. By default they are all ranks, or those that `mpu`
            names.
        mem_efficient_linear, zero_param_parallel_group, tensor_overrides: Hints without effect.
        remote_device: "cpu" keeps the shards in host memory. "nvme" needs a config whose `offload_param` says so too.
        pin_memory: Pin that host memory.
        config_dict_or_path: The config, which gives the dtype and `offload_param`.
        config: Its older name.
        enabled: If false, the block does nothing.
        dtype: That of floating-point parameters, in place of the config's. Buffers that `torch.zeros` and its like
            make with no dtype of their own get it too.
        mpu: The program's process groups.
        zero_quantized_weights, zero_quantized_nontrainable_weights: Hints too: weights are stored exactly, and the
            engine's config says how they travel.
        sequence_data_parallel_group: Another name for `data_parallel_group`.
        param_swapper: It is refused.
        skip_init: Give the parameters no values. Fill them with `load_pretrained`.
    """

    _active: "list[Init]" = []

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: dist.ProcessGroup | None = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        zero_param_parallel_group: dist.ProcessGroup | None = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        sequence_data_parallel_group: dist.ProcessGroup | None = None,
        param_swapper: Any = None,
        tensor_overrides: Any = None,
        skip_init: bool = False,
    ) -> None:
        self._enabled = enabled
        self._skip = skip_init
        self._paused = False
        if not enabled:
            return
        if param_swapper:
            raise NotImplementedError("zero.Init does not support this value of `param_swapper`")
        source = config if config_dict_or_path is None else config_dict_or_path
        parsed = None if source is None else parse_config(source)
        section = parsed.zero_config.offload_param if parsed else None
        self._dtype = dtype or (parsed.dtype if parsed else None)
        self._may_be_16_bit = self._dtype in (torch.float16, torch.bfloat16) or not (parsed or dtype)
        self._fp32_patterns = parsed.data_types.keep_in_fp32_modules if parsed else None
        if remote_device == "nvme" and not (section and section.device == "nvme"):
            raise ValueError('remote_device="nvme" needs a config whose offload_param has device "nvme" and nvme_path')
        self._offload = Offload(pin_memory) if str(remote_device) == "cpu" else None
        if section:
            self._offload = Offload.of(parsed, "offload_param")
        init_distributed()
        group = data_parallel_group or sequence_data_parallel_group or Grid.of(mpu).replicas
        self._coordinator = coordinator_for(group, select_device())
        self._coordinator.fence_collectives()
        self._ledger = self._coordinator.ledger
        offer_shards(self._ledger)
        self._mesh = Mesh(self._coordinator.transport)
        self._born: list[ShardedParameter] = []
        self._modules: dict[nn.Module, None] = {}  # Those that have registered anything in this block.
        self._on_meta: list[tuple[nn.Module, str]] = []
        self._builder_id: int | None = None  # Of the module that registered a parameter last.
        self._exits: list[contextlib.ExitStack] = []
        if module is not None:
            self._shard_existing(module)

    def _shard_existing(self, root: nn.Module) -> None:
        # The ranks have different experts, so those cannot be sharded among all of them.
        divided = (each for each in root.modules() if isinstance(each, ExpertList) and each.ep_size > 1)
        experts = {module for each in divided for module in each.modules()}
        with self:
            self._modules[root] = None
            for module in (module for module in root.modules() if module not in experts):
                for name, param in module.named_parameters(recurse=False):
                    self._register(module, name, param)

    def __enter__(self) -> "Init":
        if self._enabled:
            torch_patches.install()
            transformers_patch.install()
            stack = contextlib.ExitStack()
            self._exits.append(stack)
            if not Init._active:
                stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(_on_registration))
                stack.enter_context(nn.modules.module.register_module_module_registration_hook(_note_module))
                stack.enter_context(nn.modules.module.register_module_buffer_registration_hook(_note_module))
            if self._may_be_16_bit:
                stack.enter_context(Tables.watching())
            if self._ledger.device.type != "cpu":  # Random initialisation is far quicker on the device.
                stack.enter_context(self._ledger.device)
            Init._active.append(self)
            self._ledger.builders.append(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if not self._enabled:
            return
        if kind is None and self._on_meta:
            self._adopt_materialised()
        self._on_meta = []
        born = self._born
        self._born = []
        self._builder_id = None
        children = {child for module in self._modules for child in module.children()}
        roots = [module for module in self._modules if module not in children]
        self._modules = {}
        try:
            if kind is None:
                with self._ledger.rewriting():
                    self._finish(born, roots)
            else:
                self._coordinator.explicit.disown(born)
        finally:
            self._ledger.builders.pop()
            Init._active.pop()
            self._exits.pop().close()

    @staticmethod
    def pause(paused: bool) -> None:
        """Stop or resume the sharding of new parameters by the open blocks.

        Args:
            paused: True stops it.
        """
        for block in Init._active:
            block._paused = paused

    def _register(self, module: nn.Module, name: str, param: nn.Parameter) -> nn.Parameter | None:
        if self._paused:
            return None
        accept_full_weights(module)
        refuse_wrapping_shards(param, f"{type(module).__name__}.{name}")
        if record_of(param) or nn.parameter.is_lazy(param) or is_wrapper_subclass(param):
            return None
        if self._on_meta and not _is_still_meta(*self._on_meta[-1]):
            self._adopt_materialised()
        if param.is_meta and not self._skip:
            self._on_meta.append((module, name))
            return None
        if id(module) != self._builder_id and not self._skip:
            # Earlier modules are finished, and this barrier shards their parameters.
            self._builder_id = id(module)
            self._coordinator.barrier("zero.Init")
        if param.is_meta:
            blank = torch.empty((), dtype=param.dtype, device=self._ledger.device)
            param = nn.Parameter(blank.expand(param.shape), param.requires_grad)
        self._adopt(param, f"{type(module).__name__}.{name}")
        return param

    def _adopt_materialised(self) -> None:
        """`skip_init` and `to_empty` replace parameters on the meta device with real ones, and register nothing."""
        places = self._on_meta
        self._on_meta = []
        for module, name in places:
            if _is_still_meta(module, name):
                self._on_meta.append((module, name))
            elif (param := module._parameters.get(name)) is not None and not record_of(param):
                self._adopt(param, f"{type(module).__name__}.{name}")
                self._builder_id = None
        if self._builder_id is None:
            self._coordinator.barrier("zero.Init")

    def adopt_copy(self, param: nn.Parameter, name: str) -> None:
        """`copy.deepcopy` registers nothing, so the copy of a sharded parameter is announced here.

        Args:
            param: The copy.
            name: What errors call it.
        """
        self._adopt(param, name)
        self._builder_id = None
        if not self._skip:
            self._coordinator.barrier("zero.Init")

    def _adopt(self, param: nn.Parameter, name: str) -> None:
        record = ShardedParameter(param, self._ledger, name)
        self._born.append(record)
        if self._skip:
            record.describe(record.shape, self.dtype_for(record.dtype))
        record.place_alone(self._mesh, self._offload)
        if self._skip:
            record.reshard()
            record.unloaded = record.numel > 0
        else:
            self._coordinator.explicit.adopt(record)

    @staticmethod
    def dtype_for(dtype: torch.dtype) -> torch.dtype:
        """What the innermost open block makes of a parameter's dtype.

        Args:
            dtype: The dtype that the parameter is made with.
        """
        wanted = Init._active[-1]._dtype if Init._active else None
        return wanted if wanted and dtype.is_floating_point and dtype.itemsize > 1 else dtype

    def _finish(self, born: list[ShardedParameter], roots: list[nn.Module]) -> None:
        self._coordinator.flush("the end of zero.Init", f"{len(born)} parameters")
        kept = {tensor for root in roots for tensor in kept_in_fp32(root, self._dtype, self._fp32_patterns)}
        if self._dtype:
            cast_tables((module for root in roots for module in root.modules()), self._dtype, kept)
        self._cast(born, kept)
        new = set(born)
        for root in roots:
            if not new.isdisjoint(map(record_of, root.parameters())):
                self._ledger.built.append(self._ledger.register(root))
        cut_copies_alike(self._ledger)

    def _cast(self, born: list[ShardedParameter], kept: set[torch.Tensor]) -> None:
        # Casting last lets every initialiser draw the numbers that it would draw outside the block.
        for record in born:
            dtype = torch.float32 if record.param in kept else self.dtype_for(record.dtype)
            if not is_castable(record.param):
                continue
            if not record.buffer.packed and record.state is State.SHARDED and record.dtype != dtype:
                shard = record.shard
                record.describe(record.shape, dtype)
                record.place_alone(self._mesh, self._offload)
                record.shard.copy_(shard)
                record.reshard()


def _is_still_meta(module: nn.Module, name: str) -> bool:
    param = module._parameters.get(name)
    return param is not None and param.is_meta


def _on_registration(module: nn.Module, name: str, param: nn.Parameter) -> Any:
    _note_module(module)
    return Init._active[-1]._register(module, name, param)


def _note_module(module: nn.Module, *_: Any) -> None:
    if not Init._active[-1]._paused:
        Init._active[-1]._modules[module] = None
