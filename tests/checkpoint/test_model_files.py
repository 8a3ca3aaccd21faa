"""The `*model_states.pt` files that scripts open by themselves."""

import shutil

import pytest
import torch
import torch.distributed as dist
from checkpoint import forms, kit
from checkpoint.test_atomic import ASYNC, hold_background_writes
from checkpoint.test_resume import Nested
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.checkpoint import CheckpointError

WHOLE = "mp_rank_00_model_states.pt"


def model_files(folder):
    return sorted(path.name for path in folder.glob("*model_states.pt"))


def test_every_stage_has_the_counters_and_the_clients_state_and_below_3_the_weights(tmp_path):
    def body():
        folder, rank = tmp_path / "tag", dist.get_rank()
        for stage in 0, 3, 1, 2:  # Each save replaces the files of the one before.
            engine = kit.train(kit.make_engine(stage, "bf16"), 2)
            engine.save_checkpoint(tmp_path, "tag", {"rank": rank, "skipped_steps": "mine"})
            own = f"zero_pp_rank_{rank}_{WHOLE}" if stage == 3 else WHOLE
            assert own in model_files(folder) and len(model_files(folder)) == (2 if stage == 3 else 1)
            assert engine.load_checkpoint(tmp_path)[0] == engine._get_ckpt_name(tmp_path, "tag") == str(folder / own)
            content, want = torch.load(folder / own), kit.weights(engine)
            counters = [content[key] for key in ("global_steps", "global_samples", "dp_world_size", "skipped_steps")]
            assert counters == [2, 2 * kit.ROWS, 2, "mine"] and content["rank"] == (rank if stage == 3 else 0)
            assert content["lr_scheduler"] == engine.lr_scheduler.state_dict() and content["ds_config"] == engine.config
            module = content["module"]
            if stage == 3:
                want = {key: t if key in ("shift", "order") else t.new_empty(0) for key, t in want.items()}
            kit.assert_same(module, want)
            assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in module.values())
            assert module["head.weight"].data_ptr() == module["embed.weight"].data_ptr()
        engine.save_checkpoint(tmp_path, "tag", exclude_frozen_parameters=True)
        assert set(want) - set(torch.load(folder / WHOLE)["module"]) == {"frozen.weight", "frozen.bias"}
        kit.make_engine(2, checkpoint={"model_states": False}).save_checkpoint(tmp_path, "tag")
        assert not model_files(folder)

    run_ranks(body)


def test_an_asynchronous_save_writes_the_state_as_it_was(tmp_path):
    def body():
        release = hold_background_writes()
        engine, client_state = kit.train(kit.make_engine(1, model=Nested, **ASYNC), 2), {"seen": [torch.zeros(2)]}
        want = kit.weights(engine)
        engine.module.state_dict = engine.module.nested_state_dict
        engine.save_checkpoint(tmp_path, "tag", client_state)
        client_state["seen"][0] += 1
        kit.train(engine, 4)
        release.set()
        deepspeed.checkpoint.wait_for_saves()
        content = torch.load(tmp_path / "tag" / WHOLE)
        kit.assert_same(content["module"]["language_model"], want)
        assert (content["seen"][0].tolist(), content["lr_scheduler"]["last_epoch"]) == ([0, 0], 2)

    run_ranks(body)


def test_no_load_needs_the_file_and_it_is_no_substitute_for_the_manifest(tmp_path):
    def body():
        saved, engine = kit.train(kit.make_engine(2), 2), kit.make_engine(3, seed=1)
        saved.save_checkpoint(tmp_path, "tag")
        (tmp_path / "alone").mkdir()
        shutil.move(tmp_path / "tag" / WHOLE, tmp_path / "alone")
        engine.load_checkpoint(tmp_path, "alone", load_module_only=True)
        kit.assert_same(kit.weights(engine), kit.weights(saved))
        engine.load_checkpoint(tmp_path)
        kit.assert_near(kit.weights(kit.train(engine, kit.STEPS)), kit.oracle())
        saved.save_checkpoint(tmp_path, "tag")
        (tmp_path / "tag/manifest.json").unlink()
        with pytest.raises(CheckpointError, match="manifest.json is missing"):
            engine.load_checkpoint(tmp_path)

    run_ranks(body, world=1)


class Marked(kit.Net):
    """Each rank has one of the experts in each stack."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.full((1, 3), float(dist.get_rank())))
        self.frozen_experts = nn.Parameter(-self.experts.detach(), requires_grad=False)
        for param in self.experts, self.frozen_experts:
            param.allreduce, param.group_name = False, "ep_size_2"


@pytest.mark.parametrize("stage, node_local", [(0, False), (2, True)])
def test_the_file_has_every_ranks_part_of_a_stack_of_experts(tmp_path, stage, node_local):
    def body():
        folder = tmp_path / str(dist.get_rank() if node_local else 0)
        kit.make_engine(stage, model=Marked).save_checkpoint(folder, "tag")
        module = torch.load(folder / "tag" / WHOLE)["module"]
        return module["experts"].tolist(), module["frozen_experts"].tolist()

    assert run_ranks(body) == [([[0] * 3, [1] * 3], [[0] * 3, [-1] * 3])] * 2


def test_the_file_has_the_number_of_experts_in_each_layer(tmp_path):
    run_ranks(lambda: forms.make_engine("Mixture", 2).save_checkpoint(tmp_path, "tag"))
    assert torch.load(tmp_path / "tag" / WHOLE)["num_experts"] == [4]
