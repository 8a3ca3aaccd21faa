"""Generation at stage 3, with no optimizer and with the weights on the host or on disk."""

import pytest
import torch.distributed as dist
import transformers
from inference.kit import assert_generates_alike, build
from ranks import run_ranks
from transformers.integrations import HfDeepSpeedConfig

import deepspeed


@pytest.mark.parametrize("where, world", [("cpu", 1), ("cpu", 2), ("nvme", 2)])
def test_offloaded_weights_generate_the_plain_tokens(tmp_path, where, world):
    zero = {
        "stage": 3,
        "offload_param": {"device": where, "nvme_path": str(tmp_path), "pin_memory": True},
        "stage3_param_persistence_threshold": 0,
        "stage3_prefetch_bucket_size": 3000,
        "stage3_max_live_parameters": 6000,
    }
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}

    def rank():
        me, plain = dist.get_rank(), build("qwen2")
        plain.save_pretrained(tmp_path / "model")
        dist.barrier()
        models = [build("qwen2")]
        keep_alive = HfDeepSpeedConfig(config)
        models.append(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"))
        assert keep_alive.is_zero3() and all(hasattr(param, "ds_id") for param in models[1].parameters())
        for model in models:
            engine = deepspeed.initialize(model=model, config=config)[0]
            assert all(bool(flat.offload.swap) == (where == "nvme") for flat in engine.sharding.model.members)
            for synced in (None, False):
                assert_generates_alike(engine.module, plain, seed=me, length=2 + 2 * me, synced_gpus=synced)
            engine.empty_partition_cache()  # A rank that has stopped serves the other's gathers here.
            assert not any(param.numel() for param in model.parameters())

    run_ranks(rank, world=world)
