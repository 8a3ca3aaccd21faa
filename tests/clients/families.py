"""Sweeps the model families of transformers, each in a tiny form, through stage 3, tensor and expert parallelism.

    python tests/clients/families.py [FAMILY...]

A family passes if one step of SGD on two ranks gives the loss and the weights of plain PyTorch. The whole list takes
about twenty minutes, so the test suite runs only a few.
"""

import collections
import filecmp
import math
import os
import re
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
import transformers as hf
from clients.tiny_batches import batch_for, has_media, loss_of
from clients.tiny_configs import source_has, tiny_config
from ranks import RankFailed, run_ranks
from transformers.integrations import HfDeepSpeedConfig

import deepspeed
from deepspeed.module_inject.layers import GatherReplacedLayerParams

MOST_PARAMETERS = 5_000_000
TEXT_KINDS = (
    hf.AutoModelForImageTextToText,
    hf.AutoModelForSeq2SeqLM,
    hf.AutoModelForCausalLM,
    hf.AutoModelForMaskedLM,
)
CLASSIFIERS = (hf.AutoModelForImageClassification, hf.AutoModelForAudioClassification)
KINDS = (hf.AutoModelForSpeechSeq2Seq, *TEXT_KINDS, *CLASSIFIERS)


class Reference(NamedTuple):
    """One step of plain PyTorch."""

    batch: dict
    loss: float
    before: dict
    after: dict
    frozen: set  # The names of the parameters that the model's constructor freezes.


def kind_of(family):
    """The first of KINDS that has the family, or None."""
    return next((kind for kind in KINDS if family in kind._model_mapping._model_mapping), None)


def reference(family, folder):
    """Saves a tiny model in the folder, and takes a step from it."""
    kind = kind_of(family)
    config = tiny_config(family)
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    made = kind.from_config(config, dtype=torch.float32)
    frozen = {name for name, param in made.named_parameters() if not param.requires_grad}
    model = _saved_and_loaded(made, kind, folder, frozen)
    batch = batch_for(made.train(), classifies=kind in CLASSIFIERS)
    before = _weights(model)
    torch.manual_seed(0)
    loss = loss_of(model(**_copied(batch, "cpu")))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    after = _weights(model)
    if not all(value.isfinite().all() for value in after.values()):
        raise ValueError("its gradients are not finite")
    return Reference(batch, loss.item(), before, after, frozen)


def _saved_and_loaded(made, kind, folder, frozen):
    """Saves under the model's own names, as an export from the engine does, and under those of published files.

    The second is left out if it is the same file, or if transformers cannot read it back even without ZeRO.
    """
    own = Path(folder, "own")
    published = Path(folder, "published")
    made.save_pretrained(own, save_original_format=False)
    made.save_pretrained(published)
    model = _loaded(kind, own, frozen)
    is_same = filecmp.cmp(own / "model.safetensors", published / "model.safetensors", shallow=False)
    if is_same or not all(map(torch.equal, model.parameters(), _loaded(kind, published, frozen).parameters())):
        shutil.rmtree(published)
    return model


def _copied(batch, device):
    """Some models write to their inputs."""
    return {name: value.to(device, copy=True) for name, value in batch.items()}


def _loaded(kind, folder, frozen):
    """Without ZeRO, transformers unfreezes what it loads."""
    model = kind.from_pretrained(folder).train()
    for name, param in model.named_parameters():
        param.requires_grad_(name not in frozen)
    return model


def _weights(model):
    with GatherReplacedLayerParams(model.parameters()):
        return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def check(family, folder, expected, tensor_parallel, expert_parallel=False):
    """On every rank: load the model, take the reference's step, and compare. Returns the model."""
    kind = kind_of(family)
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}
    if tensor_parallel:
        config["tensor_parallel"] = {"autotp_size": dist.get_world_size()}
    else:
        nothing_kept = ("param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
        config["zero_optimization"] = {"stage": 3, **{f"stage3_{key}": 0 for key in nothing_kept}}
    if expert_parallel:
        config["expert_parallel"] = {"enabled": True, "autoep_size": dist.get_world_size()}
    _switch = HfDeepSpeedConfig(config)
    batch, loss, before, after, frozen = expected
    for saved in sorted(Path(folder).iterdir()):
        model = _loaded(kind, saved, frozen)
        torch.testing.assert_close(_weights(model), before, rtol=0, atol=0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    assert not expert_parallel or any(hasattr(param, "group_name") for param in model.parameters())
    torch.manual_seed(0)
    found = loss_of(engine(**_copied(batch, engine.device)))
    engine.backward(found)
    engine.step()
    assert math.isclose(found.item(), loss, rel_tol=1e-4), f"the loss is {found.item()}, not {loss}"
    steps = {name: (after[name] - before[name]).norm() for name in after}
    for name, value in _weights(model).items():
        error = (value - after[name]).norm()
        assert error <= 1e-2 * steps[name] + 1e-5 * max(steps.values()), f"{name} is off by {error / steps[name]:.0%}"
    return model


def _outcome(*arguments):
    """A word for what `check` does on this rank, and the cause."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check(*arguments)
        except ValueError as error:
            if "cannot split" not in str(error):
                raise
            return "refused", str(error)
    gathers = [str(each.message) for each in caught if "whole activations" in str(each.message)]
    return ("passes, gathering", gathers[0]) if gathers else ("passes", "")


def _cause(error):
    """The last exception of a traceback, on one line."""
    lines = str(error).splitlines()
    start = max((index for index, line in enumerate(lines) if re.match(r"\s*[\w.]*Error\b", line)), default=-1)
    return " ".join(" ".join(lines[start:]).split())[:200]


def sweep(family):
    """Yields the name of each check, its outcome and the cause."""
    kind = kind_of(family)
    with tempfile.TemporaryDirectory() as folder:
        try:
            expected = reference(family, folder)  # In this process, so that the ranks inherit what it imports.
        except Exception:
            yield "plain PyTorch", "has no tiny form", _cause(traceback.format_exc())
            return
        if kind in (hf.AutoModelForImageTextToText, hf.AutoModelForSpeechSeq2Seq) and not has_media(expected.batch):
            yield "plain PyTorch", "gets only text", ""
        checks = {"stage 3": (False, False)}
        if kind in TEXT_KINDS:
            checks["tensor parallelism"] = (True, False)
        has_stacks = any("experts." in name and value.dim() == 3 for name, value in expected.before.items())
        if has_stacks and source_has(hf.CONFIG_MAPPING[family], "@use_experts_implementation"):
            checks["expert parallelism"] = (False, True)
        for name, switches in checks.items():
            try:
                outcome = run_ranks(_outcome, family, folder, expected, *switches, timeout=60)[0]
            except RankFailed as error:
                outcome = "fails", _cause(error)
            yield name, *outcome


def main():
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    found = collections.defaultdict(list)
    for family in sys.argv[1:] or filter(kind_of, sorted(hf.CONFIG_MAPPING.keys())):
        for name, outcome, cause in sweep(family):
            print(family, name, outcome, cause, sep=" | ", flush=True)
            found[name, outcome].append(family)
    for (name, outcome), families in sorted(found.items()):
        print(f"\n{name}, {outcome}: {len(families)}\n{' '.join(families)}")


if __name__ == "__main__":
    main()
