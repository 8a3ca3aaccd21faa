"""`expert_parallel`: transformers' mixtures with their experts divided, against one process that has them all."""

import copy
import pickle
import weakref

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from clients.common import (
    ADAM,
    BATCH,
    CLIP,
    TIGHT,
    VOCABULARY,
    arguments,
    assert_same,
    auto_config,
    examples,
    load,
    logged,
    plain_training,
    saved_weights,
    tokens,
)
from ranks import run_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import HfDeepSpeedConfig

import deepspeed
from deepspeed.checkpoint import CheckpointError
from deepspeed.utils import groups
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

_SIZES = dict(vocab_size=VOCABULARY, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_experts_per_tok=2)
_SIZES |= dict(num_attention_heads=2, num_key_value_heads=2, pad_token_id=0, eos_token_id=1, bos_token_id=None)
_DEEPSEEK = dict(n_routed_experts=8, moe_intermediate_size=8, first_k_dense_replace=1, n_group=2, topk_group=1)
_LATENT = dict(q_lora_rank=8, kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8)
_AUXILIARY = dict(output_router_logits=True, router_aux_loss_coef=0.5)
FAMILIES = {
    "mixtral": dict(num_local_experts=8, **_AUXILIARY),
    "qwen3_moe": dict(num_experts=8, moe_intermediate_size=8, head_dim=8, **_AUXILIARY),
    "deepseek_v3": _DEEPSEEK | _LATENT,
    "olmoe": dict(num_experts=8),
    "gpt_oss": dict(num_local_experts=8, head_dim=8, sliding_window=4),
    "glm4_moe": dict(head_dim=8, **_DEEPSEEK),
}
CONFIGS = {name: transformers.AutoConfig.for_model(name, **_SIZES, **more) for name, more in FAMILIES.items()}
CLASSES = {name: transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] for name, config in CONFIGS.items()}


def build(family, seed=0):
    torch.manual_seed(seed)
    model = CLASSES[family](copy.deepcopy(CONFIGS[family]))
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.2 * torch.randn_like(param))
    return model.train()


def adamw(params):
    return torch.optim.AdamW([param for param in params if param.requires_grad], **ADAM)


def start(model, stage, size=2, optimizer=adamw, zero=(), **more):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 2000, **TIGHT, **dict(zero)}
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": CLIP, "zero_optimization": zero}
    config |= {"expert_parallel": {"enabled": True, "autoep_size": size}, **more}
    return deepspeed.initialize(model=model, optimizer=optimizer(model.parameters()), config=config)[0]


def loss_of(model, step, rank):
    rows = tokens(2, seed=10 * step + rank).to(model.device)
    return model(input_ids=rows, labels=rows, use_cache=False).loss


def train(engine, steps):
    for step in steps:
        engine.backward(loss_of(engine, step, dist.get_rank()))
        engine.step()
    return engine


def plain(model, steps, optimizer=adamw, loss_of=loss_of):
    """The state after so many updates on the mean of all ranks' losses."""
    optimizer, ranks = optimizer(model.parameters()), dist.get_world_size()
    for step in range(steps):
        (sum(loss_of(model, step, rank) for rank in range(ranks)) / ranks).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def state(model):
    return {key: value.to("cpu", copy=True) for key, value in model.state_dict().items()}


def stacks(model):
    return [param for name, param in model.named_parameters() if ".experts." in name]


def test_every_family_trains_as_in_one_process():
    def rank():
        for family, stage in zip(FAMILIES, (3, 2, 1, 0, 3, 2), strict=True):
            model = build(family, seed=dist.get_rank())  # The first rank's values count, for all experts.
            for mine, first in zip(model.buffers(), build(family).buffers(), strict=True):
                mine.copy_(first)
            if stage > 1:  # The reentrant kind gives the auxiliary loss no gradient, in one process too.
                model.gradient_checkpointing_enable({"use_reentrant": family == "glm4_moe"})
            engine = train(start(model, stage), range(2))
            assert {getattr(param, "ds_shape", param.shape)[0] for param in stacks(model)} == {4}
            assert_same(state(model), plain(build(family), 2))
            engine.destroy()

    run_ranks(rank)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_a_rank_that_gets_no_tokens(implementation):
    def lopsided():
        model = build("gpt_oss")
        model.set_experts_implementation(implementation)
        for layer in model.model.layers:
            layer.mlp.router.bias.data[:4] += 100
        return model

    def rank():
        expected = plain(lopsided(), 2)
        for stage in (2, 3):
            assert_same(state(train(start(lopsided(), stage), range(2)).module), expected)

    run_ranks(rank)


def test_a_run_resumes_at_any_size_and_exports(tmp_path):
    def rank():
        expected = plain(build("mixtral"), 5)
        layouts = [(3, 2, {}), (1, 4, {}), (0, 2, {"use_data_before_expert_parallelism": True}), (2, 1, {}), (3, 4, {})]
        for step, (stage, size, more) in enumerate(layouts):
            engine = start(build("mixtral", seed=step), stage, size, **more)
            engine.load_checkpoint(tmp_path)
            train(engine, [step]).save_checkpoint(tmp_path)
            engine.save_16bit_model(tmp_path, "model.safetensors")
            if dist.get_rank() == step % 4:  # Any rank may read alone, while the others go on.
                assert_same(state(engine.module), safetensors.torch.load_file(tmp_path / "model.safetensors"), 0)
        assert_same(get_fp32_state_dict_from_zero_checkpoint(tmp_path), expected)
        if dist.get_rank() == 0:
            engine.module.save_pretrained(tmp_path / "final")
            assert_same(load(tmp_path / "final").state_dict(), expected)
        dist.barrier()

        for stage in (2, 3):
            engine = start(build("mixtral", seed=7), stage)
            # The folder has a tensor for each expert, and the file has stacks.
            deepspeed.zero.load_pretrained(engine, tmp_path / ("final" if stage == 2 else "model.safetensors"))
            assert_same(state(engine.module), expected)
            engine.module.load_state_dict(build("mixtral").state_dict())
            engine.module.load_state_dict(engine.module.state_dict())
            assert_same(state(engine.module), build("mixtral").state_dict())

        fewer = CLASSES["mixtral"](transformers.AutoConfig.for_model("mixtral", **_SIZES, num_local_experts=16))
        with pytest.raises(CheckpointError, match=r"experts of all ranks make \[16,"):
            start(fewer, 1).load_checkpoint(tmp_path)

    run_ranks(rank, world=4)


def test_no_rank_holds_all_experts_while_loading(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_TRANSPORT", "torch")  # Shared memory has buffers that are larger than this model.
    config = copy.deepcopy(CONFIGS["mixtral"])
    config.update({"num_hidden_layers": 8, "intermediate_size": 256, "use_cache": False})
    all_experts = 8 * 8 * 3 * 256 * 16 * 4

    class Memory(TorchDispatchMode):
        """The most bytes that were alive at once, in tensors that torch allocated."""

        peak = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunction():
                result = func(*args, **(kwargs or {}))
                if type(result) is torch.Tensor and not result.is_meta:
                    storage = result.untyped_storage()
                    alive[storage] = storage.nbytes() if storage.resizable() else 0  # A mapped file is not.
                    self.peak = max(self.peak, sum(alive.values()))
            return result

    def as_trainer_does():
        known = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}, "train_batch_size": 8})  # noqa: F841
        return CLASSES["mixtral"].from_pretrained(tmp_path)

    def inside_init():
        with deepspeed.zero.Init():
            return CLASSES["mixtral"].from_pretrained(tmp_path)

    def by_ranges():
        with deepspeed.zero.Init(skip_init=True):
            model = CLASSES["mixtral"](config)
        deepspeed.zero.load_pretrained(model, tmp_path)
        return model

    def rank():
        torch.manual_seed(0)
        whole = CLASSES["mixtral"](config)
        whole.save_pretrained(tmp_path)
        dist.barrier()
        for build, stage in ((as_trainer_does, 3), (inside_init, 2), (by_ranges, 0)):
            alive.clear()
            with Memory() as memory:
                engine = start(build(), stage, 4)
            assert all_experts / 4 < memory.peak < all_experts / 2, build.__name__
            assert_same(loss_of(engine.module, 0, dist.get_rank()), loss_of(whole, 0, dist.get_rank()))

    alive = weakref.WeakKeyDictionary()
    run_ranks(rank, world=4)


def test_lora_whole_tensor_optimizers_and_copies():
    def adapted(targets=("q_proj", "v_proj"), **options):
        model = build("qwen3_moe")
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(targets), **options))

    def rank():
        expected = plain(adapted(), 2)
        for stage in (1, 3):
            assert_same(state(train(start(adapted(), stage), range(2)).module), expected)
        with pytest.raises(NotImplementedError, match="has an adapter"):
            start(adapted(target_parameters=["experts.down_proj"]), 2)

        adafactor = lambda params: torch.optim.Adafactor(params, lr=0.01)
        expected = plain(build("olmoe"), 2, adafactor)
        for stage in (0, 2):
            model = train(start(build("olmoe"), stage, optimizer=adafactor), range(2)).module
            assert_same(state(model), expected, 2e-4)
        with pytest.raises(RuntimeError, match="edit would be lost"):
            model.state_dict()["model.layers.0.mlp.experts.down_proj"].zero_()

        loss = loss_of(model, 0, dist.get_rank())
        assert_same(loss_of(copy.deepcopy(model), 0, dist.get_rank()), loss)
        restored = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        with pytest.raises(RuntimeError, match="call deepspeed.initialize"):
            loss_of(restored, 0, 0)
        assert_same(loss_of(start(restored, 3, expert_parallel={}), 0, dist.get_rank()), loss)

    run_ranks(rank)


def test_16_bits_offload_and_generation():
    def rank():
        me = dist.get_rank()
        whole = build("glm4_moe")
        whole.model.layers[1].mlp.gate.weight.data *= 100  # So that rounding changes no route.
        (sum(loss_of(whole, 0, each) for each in range(2)) / 2).backward()
        norm = torch.nn.utils.get_total_norm([param.grad for param in whole.parameters()]).item()
        offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
        for stage, zero, section in (
            (3, offload, {"bf16": {"enabled": True}}),
            (2, {}, {"fp16": {"enabled": True, "initial_scale_power": 4}}),
            (1, {}, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
        ):
            engine = train(start(copy.deepcopy(whole), stage, zero=zero, **section), [0])
            assert engine.get_global_grad_norm() == pytest.approx(norm, rel=0.05)

        prompt = tokens(1, seed=me)[:, : 3 + me]
        options = {"max_new_tokens": 2 + 3 * me, "do_sample": False}
        engine = start(copy.deepcopy(whole), 3)
        found = engine.module.eval().generate(prompt.to(engine.device), synced_gpus=True, **options)
        assert torch.equal(found.cpu(), whole.eval().generate(prompt, **options))

    run_ranks(rank)


def test_second_derivatives_and_a_rank_that_has_no_tokens():
    def derivatives(layer):
        rows = torch.randn(1, 3 * dist.get_rank(), 16, generator=torch.Generator().manual_seed(0))
        rows = rows.to(layer.gate.weight.device).requires_grad_()
        _, weights, choices = layer.gate(rows)
        loss = layer.experts(rows[0], choices, weights).square().sum()
        [first] = torch.autograd.grad(loss, rows, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), rows)[0]

    def rank():
        models = [build("mixtral") for _ in range(2)]
        for model in models:
            model.set_experts_implementation("eager")
        engine = start(models[0], 0)
        found = derivatives(engine.module.model.layers[0].mlp)
        if dist.get_rank():
            assert_same(found, derivatives(models[1].model.layers[0].mlp))

    run_ranks(rank)


def test_a_layer_waits_for_the_device_once_and_uses_grouped_products():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func._opname)
            return func(*args, **(kwargs or {}))

    def rank():
        layer = start(build("mixtral"), 1).module.model.layers[0].mlp
        tolist = torch.Tensor.tolist
        torch.Tensor.tolist = lambda tensor: names.append("tolist") or tolist(tensor)
        with Operators():
            layer(torch.randn(1, 8, 16, device=layer.gate.weight.device))
        waits = [name for name in names if name in ("tolist", "_local_scalar_dense", "nonzero")]
        assert waits == ["tolist"] and names.count("_grouped_mm") == 2

    def recomputed():
        model = build("mixtral")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        engine = start(model, 1)
        with Operators():
            train(engine, [0])
        # Counts, weights and tokens go out, and results come back. Recomputation needs no results, nor backward counts.
        assert names.count("alltoall_base_") == (4 + 3 + 3) * len(model.model.layers)

    names = []
    run_ranks(rank)
    run_ranks(recomputed)


class MarkedMixture(nn.Module):
    """It has an exchange of its own, in which every expert gets every token."""

    def __init__(self, size):
        super().__init__()
        torch.manual_seed(0)
        self.gate = nn.Linear(6, 4)
        self.weights = nn.Parameter(torch.randn(4, 6, 6).chunk(size)[dist.get_rank() % size].clone())
        self.name = f"ep_size_{size}" if size > 1 else None
        if self.name:
            groups._create_expert_and_data_parallel(size)
            self.weights.allreduce = False
            self.weights.group_name = self.name

    def forward(self, step, rank):
        rows = torch.randn(3, 6, generator=torch.Generator().manual_seed(10 * step + rank)).to(self.gate.bias.device)
        if self.name:
            group = groups._get_expert_parallel_group(self.name)
            arrived = rows.new_empty(group.size() * 3, 6)
            dist.all_gather_into_tensor(arrived, rows, group)
            results = (arrived.view(-1, 1, 3, 6) @ self.weights).contiguous()
            results = differentiable.all_to_all_single(torch.empty_like(results), results, group=group).flatten(0, 1)
        else:
            results = rows @ self.weights
        return torch.einsum("etw,te->tw", results, self.gate(rows).softmax(-1)).square().mean()


def test_marked_experts_train_and_resume_at_another_size(tmp_path):
    def rank():
        for step, (stage, size) in enumerate([(2, 2), (3, 2), (0, 4), (1, 1)]):
            engine = start(MarkedMixture(size), stage, expert_parallel={})
            engine.load_checkpoint(tmp_path)
            engine.backward(engine(step, dist.get_rank()))
            engine.step()
            engine.save_checkpoint(tmp_path)
        assert_same(state(engine.module), plain(MarkedMixture(1), 4, loss_of=MarkedMixture.forward))

    run_ranks(rank, world=4)


def test_mistakes_are_named():
    def rank():
        section = lambda **keys: {"expert_parallel": {"enabled": True, "autoep_size": 2, **keys}}
        odd = CLASSES["mixtral"](transformers.AutoConfig.for_model("mixtral", **_SIZES, num_local_experts=3))
        model = build("qwen3_moe")
        mistakes = {
            "does not divide the 2 rank": (model, section(autoep_size=4)),
            "does not divide the 3 experts": (odd, {}),
            "top_k is 4, but the model's num_experts_per_tok is 2": (model, section(top_k=4)),
            "expert_tensor_parallel_size": (model, section(expert_tensor_parallel_size=2)),
            "combined with tensor parallelism": (model, {"tensor_parallel": {"autotp_size": 2}}),
        }
        for message, (wrong, config) in mistakes.items():
            with pytest.raises((ValueError, NotImplementedError), match=message):
                start(wrong, 2, **config)
        start(model, 2, **section(preset_model="qwen3_moe", top_k=2, score_func="auto", load_balance_coeff=None))
        with pytest.raises(ValueError, match="is divided 2 ways"):
            start(model, 2, 1)

    run_ranks(rank)


@pytest.mark.parametrize("stage, sequence", [(2, 1), (3, 2)])
def test_trainer_saves_and_resumes(pretrained, tmp_path, stage, sequence):
    """With `sequence` 2, the ranks that share a sequence also divide the experts, as do those of the other half."""
    rows, source, world = tokens(2 * BATCH), pretrained / "mixtral", 2 * sequence

    def run(folder, size, resume=None):
        config = auto_config(stage, expert_parallel={"enabled": True, "autoep_size": size})
        settings = {"save_strategy": "steps", "save_steps": 1}
        if sequence > 1:
            handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
            sizes = {"sp_size": sequence, "dp_replicate_size": 2}
            settings["parallelism_config"] = ParallelismConfig(sp_backend="deepspeed", sp_handler=handler, **sizes)
        args = arguments(folder, config, **settings)
        trainer = transformers.Trainer(load(source), args, train_dataset=examples(rows))
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model(folder / "final")
        return logged(trainer, "grad_norm")

    expected = plain_training(source, rows.split(BATCH))
    assert_same(run_ranks(run, tmp_path, 2, world=world)[0], expected["grad_norm"], 2e-4)
    assert_same(saved_weights(tmp_path / "final"), expected["weights"][-1])
    run_ranks(run, tmp_path / "again", world, str(tmp_path / "checkpoint-1"), world=world)
    assert_same(saved_weights(tmp_path / "again/final"), expected["weights"][-1])
