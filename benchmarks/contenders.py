"""Each way to run a workload. All clip to norm 1 and apply AdamW to fp32 weights, so their losses must agree."""

import functools
import re
from collections.abc import Callable
from typing import Any

import parallelism
import shipped
import torch
import torch.distributed as dist
from pipeline import PipelineStep
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from virtual_clock import RANKS
from workloads import Cache, Model, Workload

Step = Callable[[Tensor], Tensor]  # From a batch to the loss.

NAMES = [
    *("floor", "ddp", "fsdp2"),
    *(f"ours{stage}{transport}" for stage in range(4) for transport in ("", "-torch")),
    *(f"upstream{stage}" for stage in range(4)),
    *("ours-adam", "upstream-adam"),
]
_DECAY = 0.01


def stage_of(name: str) -> int | None:
    match = re.match(r"(?:ours|upstream)(\d)", name)
    return int(match[1]) if match else None


def can_run(name: str, work: Workload) -> bool:
    if work.task == "adam" or name.endswith("-adam"):
        return work.task == "adam" and name in ("floor", "ours-adam", "upstream-adam")
    if work.task == "generate":
        return name in ("floor", "fsdp2") or stage_of(name) == 3
    if work.parallel or work.tiles:  # DDP runs the plain model, to check the losses.
        stage = {"hierarchical": 3, "pipeline": 1}.get(work.parallel, 2)
        return (name == "ddp" and work.parallel != "experts") or stage_of(name) == stage
    return not work.offload or name in ("floor", "ddp") or bool(stage_of(name))


def zero_config(work: Workload, stage: int) -> dict[str, Any]:
    micro_batches = work.rows if work.parallel == "pipeline" else 1
    config = {
        "train_micro_batch_size_per_gpu": work.rows // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": work.bf16},
        "optimizer": {"type": "AdamW", "params": {"lr": work.lr, "weight_decay": _DECAY}},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": work.bucket,
            "allgather_bucket_size": work.bucket,
            "stage3_prefetch_bucket_size": work.bucket,
            "stage3_max_live_parameters": work.live,
            "stage3_max_reuse_distance": work.reuse,
            "stage3_param_persistence_threshold": work.persistent,
            **({"offload_optimizer": {"device": "cpu", "pin_memory": True}} if work.offload else {}),
        },
    }
    if work.case:
        config["zero_optimization"] = shipped.zero_section(work.case, stage)
        config["gradient_accumulation_steps"] = work.case.micro
        if work.case.hybrid:
            config["zero_optimization"]["mics_shard_size"] = RANKS
        if work.case.divided:
            config["expert_parallel"] = {"enabled": True, "autoep_size": dist.get_world_size()}
    return config


def prepare(name: str, work: Workload, model: Model, device: torch.device) -> tuple[Step, Callable[[], None]]:
    """The step, and what frees its memory afterwards."""
    stage = stage_of(name)
    if stage is not None and work.parallel == "pipeline":
        pipeline = PipelineStep(model)
        engine = _engine(name, stage, work, pipeline.module, device)
        step: Any = functools.partial(pipeline, engine)
        step.bubble = pipeline.watch.bubble
        return step, engine.destroy
    if stage is not None:
        engine = _engine(name, stage, work, model, device)
        step = functools.partial(engine_step, engine, micro=work.case.micro if work.case else 1)
        if work.task == "generate":
            step = _generate(engine, work)
        return step, engine.destroy
    if name == "fsdp2":
        _shard(model, work, device)
    elif name == "floor" and work.bf16:
        model.bfloat16()
    if work.task == "generate":
        step = _generate(model, work)
    else:
        step = _floor(model, work, device) if name == "floor" else _plain(name, model, work, device)
    return step, lambda: None


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


def _adamw(params: list[Any], work: Workload) -> torch.optim.AdamW:
    return torch.optim.AdamW(params, lr=work.lr, weight_decay=_DECAY, fused=True)


def _engine(name: str, stage: int, work: Workload, model: Model, device: torch.device) -> Any:
    import deepspeed

    config, optimizer = zero_config(work, stage), None
    mpu, params = parallelism.prepare(work, model, config), _trained(model)
    if work.parallel == "experts":
        from deepspeed.moe.utils import configure_moe_param_groups

        params = configure_moe_param_groups(params)
    # Trainer passes torch's AdamW. On GPUs upstream gets it too, since its FusedAdam would have to be compiled first.
    # Upstream replaces the experts that it divides, so there it must make the optimizer itself.
    if work.case and work.case.divided and name.startswith("upstream"):
        config["expert_parallel"]["preset_model"] = "qwen3_moe"
        config["optimizer"]["params"]["torch_adam"] = True
        params = []
    elif work.case or (name.startswith("upstream") and device.type == "cuda" and not work.offload):
        del config["optimizer"]
        optimizer = _adamw(params, work)
    return deepspeed.initialize(
        model=model, model_parameters=params or None, mpu=mpu, optimizer=optimizer, config=config
    )[0]


def engine_step(engine: Any, ids: Tensor, micro: int = 1) -> Tensor:
    for _ in range(micro):
        loss = engine(ids[:, :-1], ids[:, 1:])
        engine.backward(loss)
        engine.step()
    return loss


def _shard(model: Model, work: Workload, device: torch.device) -> None:
    options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (dist.get_world_size(),))}
    if work.case and work.case.hybrid:
        options["mesh"] = init_device_mesh(device.type, (2, RANKS), mesh_dim_names=("replicate", "shard"))
    if work.bf16:
        options["mp_policy"] = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    if work.bf16 and work.case:  # Frozen weights need no fp32 copy, and ZeRO keeps none.
        for param in model.parameters():
            if not param.requires_grad:
                param.data = param.data.bfloat16()
    if work.reuse:  # ZeRO may keep the model gathered, so FSDP2 may too.
        options["reshard_after_forward"] = False
    for layer in model.layers:
        fully_shard(layer, **options)
    fully_shard(model, **options)


def _plain(name: str, model: nn.Module, work: Workload, device: torch.device) -> Step:
    params = _trained(model)
    optimizer = _adamw(params, work)
    micro = work.case.micro if work.case else 1
    if name == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def step(ids: Tensor) -> Tensor:
        for index in range(micro):
            if name == "fsdp2" and micro > 1:
                model.set_requires_all_reduce(index + 1 == micro)
            with torch.autocast(device.type, torch.bfloat16, enabled=work.bf16 and name == "ddp"):
                loss = model(ids[:, :-1], ids[:, 1:])
            (loss / micro if micro > 1 else loss).backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _floor(model: Model, work: Workload, device: torch.device) -> Step:
    """What no sharding can avoid: forward, backward, and AdamW over one rank's share. The model does not learn."""
    params = _trained(model)
    share = torch.ones(2, sum(param.numel() for param in params) // dist.get_world_size() // 64 * 64, device=device)
    optimizer = _adamw([_with_grad(*piece) for piece in share.split(2**28, dim=1)], work)

    def step(ids: Tensor) -> Tensor:
        for _ in range(work.case.micro if work.case else 1):
            loss = model(ids[:, :-1], ids[:, 1:])
            loss.backward()
        optimizer.step()
        for param in params:
            param.grad = None
        return loss

    return step


def _with_grad(values: Tensor, grad: Tensor) -> nn.Parameter:
    param = nn.Parameter(values)
    param.grad = grad
    return param


def _generate(model: nn.Module, work: Workload) -> Step:
    """The loss is that of the chosen tokens."""
    model.eval()

    @torch.no_grad()
    def step(ids: Tensor) -> Tensor:
        caches, scores = [Cache() for _ in range(work.layers)], []
        for _ in range(work.length):
            score, ids = model(ids, None, caches)[:, -1:].log_softmax(-1).max(-1)
            scores.append(score)
        return -torch.cat(scores).mean()

    return step


def adam_step(name: str, work: Workload) -> Step:
    """The floor moves the memory that Adam moves, and computes next to nothing. The loss is a sample of the weights."""
    torch.manual_seed(0)
    weights = _with_grad(torch.randn(work.vocab * work.width), torch.randn(work.vocab * work.width))
    if name == "floor":
        values, grad, moments = weights.detach(), weights.grad, torch.ones(2, len(weights))
        update: Callable[[], Any] = lambda: (moments.neg_(), values.sub_(grad))  # type: ignore[arg-type]
    else:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        update = DeepSpeedCPUAdam([weights], lr=0.01, weight_decay=_DECAY).step

    def step(_: Tensor) -> Tensor:
        update()
        return weights.detach()[-64:] @ weights.grad[-64:]  # type: ignore[index]

    return step
