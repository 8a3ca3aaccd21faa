"""Lightning's Trainer and Fabric, and its checkpoint converter."""

import lightning
import pytest
import torch
import torch.distributed as dist
from clients.common import (
    ACCUMULATION,
    ADAM,
    BATCH,
    CLIP,
    MICRO,
    ON_CPU,
    RANKS,
    VOCABULARY,
    alone,
    assert_same,
    plain_steps,
    tokens,
    weights,
)
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from ranks import run_ranks
from torch import nn
from torch.utils.data import DataLoader

import deepspeed

ROWS = tokens(2 * BATCH)
HARDWARE = {"accelerator": "cpu" if ON_CPU else "cuda", "devices": RANKS}


def strategy(library, **options):
    """Lightning refuses DeepSpeed without CUDA, so on CPU a subclass leaves out that check."""
    base = library.strategies.DeepSpeedStrategy

    class OnCpu(base):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            super(base, self).setup_environment()

        def setup_distributed(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

        def _setup_distributed(self):
            self._set_world_ranks()
            self._init_deepspeed_distributed()
            self._format_config()
            self._config_initialized = True

    return (OnCpu if ON_CPU else base)(cluster_environment=LightningEnvironment(), **options)


def network():
    torch.manual_seed(0)
    with torch.device("cpu"):
        return nn.Sequential(nn.Embedding(VOCABULARY, 9), nn.Linear(9, 2000), nn.Tanh(), nn.Linear(2000, VOCABULARY))


def loss_of(net, rows):
    return nn.functional.cross_entropy(net(rows[:, :-1]).transpose(1, 2), rows[:, 1:])


def decay(step):
    return 0.7**step


@alone
def plain(epochs):
    net = network()
    history = plain_steps(net, epochs * ROWS.split(BATCH), loss_of, decay)
    return history["weights"][-1], loss_of(net, ROWS).item()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.batches = None, 0

    def configure_model(self):
        self.net = self.net or network()

    def training_step(self, rows):
        self.batches += 1
        return ACCUMULATION * loss_of(self.net, rows)  # Lightning divides by this, and then `backward` does again.

    def validation_step(self, rows):
        self.log("loss", loss_of(self.net, rows), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **ADAM)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, decay), "interval": "step"}]


def make_trainer(folder, epochs, **options):
    return lightning.Trainer(
        strategy=strategy(lightning.pytorch, logging_batch_size_per_gpu=MICRO, **options),
        default_root_dir=folder,
        max_epochs=epochs,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=CLIP,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        **HARDWARE,
    )


class Share:
    """This rank's micro-batches. The rank is known only once Lightning has started the group."""

    def __len__(self):
        return len(ROWS) // (MICRO * RANKS)

    def __iter__(self):
        return iter(DataLoader(ROWS[dist.get_rank() :: RANKS], MICRO))


@pytest.mark.parametrize("options", [{"stage": 2}, {"stage": 3}], ids=str)
def test_trainer_fits_resumes_validates_and_converts(tmp_path, options):
    def rank(epochs, checkpoint):
        trainer, module = make_trainer(tmp_path, epochs, **options), Module()
        trainer.fit(module, Share(), Share(), ckpt_path=checkpoint)
        assert isinstance(trainer.strategy.model, deepspeed.DeepSpeedEngine) and module.batches == len(Share())
        assert hasattr(module.net[0].weight, "ds_id") == (options["stage"] == 3)
        trainer.save_checkpoint(tmp_path / "last")
        return weights(module.net), trainer.validate(module, Share(), verbose=False)[0]["loss"]

    def validate():
        trainer = make_trainer(tmp_path, 1, **options)
        return trainer.validate(Module(), Share(), ckpt_path=tmp_path / "last", verbose=False)[0]["loss"]

    assert_same(run_ranks(rank, 1, None, start=False), RANKS * [plain(1)])
    expected = plain(2)
    assert_same(run_ranks(rank, 2, tmp_path / "last", start=False), RANKS * [expected])
    assert_same(run_ranks(validate, start=False), RANKS * [expected[1]])

    @alone
    def convert():
        convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "last", tmp_path / "whole.ckpt")
        return weights(Module.load_from_checkpoint(tmp_path / "whole.ckpt", weights_only=False).net)

    def load_whole():
        trainer = make_trainer(tmp_path, 1, stage=3, load_full_weights=True)
        path = tmp_path / "whole.ckpt"
        return trainer.validate(Module(), Share(), ckpt_path=path, verbose=False, weights_only=False)[0]["loss"]

    assert_same(convert(), expected[0])
    assert_same(run_ranks(load_whole, start=False), RANKS * [expected[1]])


def test_trainer_offloads_to_the_host(tmp_path):
    def rank():
        module = Module()
        make_trainer(tmp_path, 1, stage=3, offload_optimizer=True, offload_parameters=True).fit(module, Share())
        return weights(module.net)

    assert_same(run_ranks(rank, start=False), RANKS * [plain(1)[0]])


@pytest.mark.parametrize("stage", [1, 3])
def test_fabric_trains_and_resumes(tmp_path, stage):
    def rank(resume):
        config = {"train_micro_batch_size_per_gpu": BATCH // RANKS, "gradient_clipping": CLIP}
        config["zero_optimization"] = {"stage": stage}
        fabric = lightning.Fabric(strategy=strategy(lightning.fabric, config=config), **HARDWARE)
        fabric.launch()
        with fabric.init_module():
            net = network()
        assert hasattr(net[0].weight, "ds_id") == (stage == 3)
        model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), **ADAM))
        state = {"model": model, "optimizer": optimizer, "step": 0}
        if resume:
            fabric.load(tmp_path / "state", state)
        for rows in ROWS.to(fabric.device).split(BATCH):
            optimizer.param_groups[0]["lr"] = ADAM["lr"] * decay(state["step"])
            optimizer.zero_grad()
            fabric.backward(loss_of(model, rows[fabric.global_rank :: RANKS]))
            optimizer.step()
            state["step"] += 1
        fabric.save(tmp_path / "state", state)
        return weights(net)

    assert_same(run_ranks(rank, False, start=False), RANKS * [plain(1)[0]])
    assert_same(run_ranks(rank, True, start=False), RANKS * [plain(2)[0]])
