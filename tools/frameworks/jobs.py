"""The frameworks, and the jobs that each is given."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inputs import ACCUMULATION, MICRO_BATCH, RANKS, STEPS, write_json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

HALFWAY = STEPS // 2
LEARNING_RATE = 0.002


@dataclass(frozen=True)
class Job:
    framework: str
    task: str
    stage: int
    precision: str
    settings: dict[str, Any] = field(default_factory=dict)  # In the framework's own terms.
    model: str = "llama"  # One of those that `inputs` writes, or a name on the hub.
    tensor_parallel: int = 1
    upstream_stage: int | None = None  # The stage to compare with, if upstream cannot do the job at this one.
    untiled_upstream: bool = False  # Upstream computes the loss in one piece, since its tiled loss is wrong.

    @property
    def label(self) -> str:
        return f"{self.framework} {self.task} stage{self.stage} {self.precision}"

    def source(self, inputs: Path) -> str:
        """What to give `from_pretrained` for the model as it is before training."""
        return str(inputs / self.model)


@dataclass(frozen=True)
class Run:
    """One training of a job, from the start or from halfway."""

    job: Job
    inputs: Path
    folder: Path
    resumes: Path | None  # The folder of the run whose checkpoint it continues.
    launch: Callable[..., None]  # Starts a module, with its arguments, on every rank.
    call: Callable[..., None]  # Runs one of the framework's commands, which starts the ranks itself.

    @property
    def model(self) -> str:
        return self.job.source(self.inputs)

    @property
    def output(self) -> Path:
        return self.folder / "output"


@dataclass(frozen=True)
class Result:
    losses: dict[int, float]  # Of the steps that this run took.
    export: Path


def _zero(job: Job) -> dict[str, Any]:
    """The threshold is 0, or stage 3 would leave most of a tiny model whole."""
    gathering = {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    return {"stage": job.stage, "reduce_bucket_size": 100_000, **(gathering if job.stage == 3 else {})}


def _trainer_arguments(run: Run) -> dict[str, Any]:
    """Those of transformers' Trainer, on which four of the frameworks build."""
    job = run.job
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config: dict[str, Any] = dict.fromkeys((*automatic, "gradient_clipping"), "auto")
    config["bf16"] = {"enabled": "auto"}
    config["zero_allow_untested_optimizer"] = True
    config["zero_optimization"] = _zero(job)
    if job.tensor_parallel > 1:
        config["tensor_parallel"] = {"autotp_size": job.tensor_parallel}
    arguments = {
        "deepspeed": write_json(run.folder / "deepspeed.json", config),
        "output_dir": run.output,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "bf16": job.precision == "bf16",
        "per_device_train_batch_size": MICRO_BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "learning_rate": LEARNING_RATE,
        "max_steps": STEPS,
        "save_steps": HALFWAY,
        "logging_steps": 1,
        "report_to": "none",
    }
    if run.resumes:
        arguments["resume_from_checkpoint"] = run.resumes / "output" / f"checkpoint-{HALFWAY}"
    return arguments


def _trainer_result(run: Run, export: Path) -> Result:
    state = json.loads((run.output / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())
    # The history includes what was resumed. Only a run that took the first half itself has saved there.
    first = 0 if (run.output / f"checkpoint-{HALFWAY}").exists() else HALFWAY
    logged = [entry for entry in state["log_history"] if "loss" in entry]
    return Result({entry["step"]: entry["loss"] for entry in logged[first:]}, export)


def _flags(arguments: dict[str, Any]) -> list[str]:
    """None stands for a flag without a value."""
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in arguments.items()]


def llama_factory(run: Run) -> Result:
    text = run.inputs / "text" / "train.json"
    pairs = {"prompt": "instruction", "chosen": "output", "rejected": "rejected"}
    pictures = {"prompt": "instruction", "query": None, "response": "output", "images": "images"}
    data_sets = {
        "text": {"file_name": text},
        "pairs": {"file_name": text, "ranking": True, "columns": pairs},
        "pictures": {"file_name": run.inputs / "pictures" / "train.json", "columns": pictures},
    }
    write_json(run.folder / "dataset_info.json", data_sets)
    arguments = {
        **_trainer_arguments(run),
        "model_name_or_path": run.model,
        "do_train": True,
        "stage": "sft",
        "finetuning_type": "full",
        "dataset_dir": run.folder,
        "dataset": "text",
        "template": "default",
        **run.job.settings,
    }
    run.launch("llamafactory.cli", "train", write_json(run.folder / "job.yaml", arguments))
    return _trainer_result(run, run.output)


def ms_swift(run: Run) -> Result:
    arguments = {
        **_trainer_arguments(run),
        "model": run.model,
        "model_type": "llama",
        "template": "default",
        "torch_dtype": "bfloat16" if run.job.precision == "bf16" else "float32",
        "fp16": False,
        "dataset": run.inputs / "text" / "train.json",
        "add_version": False,
        "check_model": False,
        "dataloader_num_workers": 0,
        **run.job.settings,
    }
    run.launch("swift.cli.sft", *_flags(arguments))
    return _trainer_result(run, run.output / f"checkpoint-{STEPS}")


def axolotl(run: Run) -> Result:
    arguments = _trainer_arguments(run)
    arguments["micro_batch_size"] = arguments.pop("per_device_train_batch_size")
    arguments |= {
        "base_model": run.model,
        "datasets": [{"path": run.inputs / "text" / "train.json", "ds_type": "json", "type": "alpaca"}],
        "dataset_prepared_path": run.folder / "prepared",
        "dataset_num_proc": 1,
        "sequence_len": 256,
        "optimizer": "adamw_torch",
        "warmup_steps": 0,
        "seed": 42,  # It otherwise shuffles the data anew in every run.
        **run.job.settings,
    }
    run.launch("axolotl.cli.train", write_json(run.folder / "job.yaml", arguments))
    return _trainer_result(run, run.output)


def sentence_transformers(run: Run) -> Result:
    arguments = {**_trainer_arguments(run), "model": run.model, "data": run.inputs / "text", **run.job.settings}
    run.launch("train_embeddings", write_json(run.folder / "job.json", arguments))
    return _trainer_result(run, run.output)


def openrlhf(run: Run) -> Result:
    job = run.job
    rewards = "reward" in job.task
    checkpoints = run.folder / "checkpoints"
    batch = MICRO_BATCH * ACCUMULATION * RANKS // job.tensor_parallel
    if run.resumes:
        tag = f"global_step{HALFWAY}"
        shutil.copytree(run.resumes / "checkpoints" / tag, checkpoints / tag)
        (checkpoints / "latest").write_text(tag)
    columns = {"data.input_key": "instruction", "data.output_key": "output"}
    if rewards:
        columns = {"data.prompt_key": "instruction", "data.chosen_key": "output", "data.rejected_key": "rejected"}
        # It would otherwise take a hundredth of the rows for this, which here is none.
        columns["eval.dataset"] = str(run.inputs / "text" / "train.json")
    arguments = {
        **columns,
        "data.dataset": run.inputs / "text" / "train.json",
        "data.max_samples": STEPS * batch,
        "model.model_name_or_path": run.model,
        "ds.zero_stage": job.stage,
        "ds.param_dtype": job.precision,
        "ds.tensor_parallel_size": job.tensor_parallel,
        "ds.attn_implementation": "sdpa",
        "train.batch_size": batch,
        "train.micro_batch_size": MICRO_BATCH,
        "train.max_epochs": 1,
        "adam.lr": LEARNING_RATE,
        "ckpt.output_dir": run.output,
        "ckpt.path": checkpoints,
        "ckpt.save_steps": HALFWAY,
        "ckpt.load_enable": None,
        "logger.tensorboard_dir": run.folder,
        "logger.wandb.run_name": "events",
        **job.settings,
    }
    run.launch("openrlhf.cli.train_rm" if rewards else "openrlhf.cli.train_sft", *_flags(arguments))
    events = EventAccumulator(str(run.folder / "events")).Reload()
    return Result({event.step: event.value for event in events.Scalars("train/loss_mean")}, run.output)


def arctic_training(run: Run) -> Result:
    source = {
        "type": "huggingface_instruct",
        "name_or_path": "json",
        "kwargs": {"data_files": run.inputs / "text" / "train.json"},
        "role_mapping": {"user": "instruction", "assistant": "output"},
    }
    saves = {"save_end_of_training": True}
    log = run.folder / "metrics.jsonl"
    arguments = {
        "type": "sft",
        "micro_batch_size": MICRO_BATCH,
        "train_iters": STEPS,
        "train_log_metrics_path": log,
        "deepspeed": {"zero_optimization": _zero(run.job)},
        "model": {"name_or_path": run.model, "dtype": run.job.precision},
        "optimizer": {"lr": LEARNING_RATE},
        "data": {"sources": [source], "max_length": 256, "num_proc": 1, "dl_num_workers": 1, "cache_dir": run.folder},
        "checkpoint": [
            {"type": "deepspeed", "output_dir": run.folder / "checkpoints", "auto_resume": True, **saves},
            {"type": "huggingface", "output_dir": run.output, **saves},
        ],
        **run.job.settings,
    }
    # Its periodic checkpoints are labelled one step early, so the run to continue is one that was told to stop.
    for stop in (HALFWAY, 0) if run.resumes else (0,):
        config = write_json(run.folder / "job.yaml", {**arguments, "exit_iteration": stop})
        log.unlink(missing_ok=True)
        run.call("arctic_training", config)
    losses = [json.loads(line)["loss"] for line in log.read_text().splitlines()]
    return Result(dict(enumerate(losses, STEPS + 1 - len(losses))), run.output / f"global_step_{STEPS}")


@dataclass(frozen=True)
class Framework:
    package: str  # Installed without its dependencies, some of which need CUDA. requirements/ lists those in use.
    train: Callable[[Run], Result]


FRAMEWORKS = {
    "llama-factory": Framework("llamafactory==0.9.5", llama_factory),
    "openrlhf": Framework("openrlhf==0.11.2", openrlhf),
    "ms-swift": Framework("ms-swift==4.6.0", ms_swift),
    "axolotl": Framework("axolotl==0.19.0", axolotl),
    "arctic-training": Framework("arctic-training==0.8.0", arctic_training),
    "sentence-transformers": Framework("sentence-transformers==6.2.0", sentence_transformers),
}

_REWARD = {"stage": "rm", "finetuning_type": "lora", "dataset": "pairs"}
_PICTURES = {"dataset": "pictures", "template": "llava", "freeze_vision_tower": False}
_ADAPTER = {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
_ADAPTER |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False)  # These need CUDA.
_SPLIT_SEQUENCES = {"sequence_parallel_size": 2, "micro_batch_size": 1}
_MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
JOBS = [
    Job("llama-factory", "full", 2, "fp32"),
    Job("llama-factory", "full", 3, "bf16"),
    Job("llama-factory", "reward-lora", 3, "fp32", _REWARD),
    Job("llama-factory", "multimodal", 3, "fp32", _PICTURES, model="llava"),
    Job("openrlhf", "full", 2, "fp16"),
    Job("openrlhf", "full", 3, "bf16"),
    Job("openrlhf", "tensor-parallel", 2, "bf16", tensor_parallel=2),
    Job("openrlhf", "reward-lora", 3, "bf16", {"ds.lora.rank": 8}),
    Job("ms-swift", "lora", 2, "fp32", {"tuner_type": "lora"}),
    Job("ms-swift", "full", 3, "bf16", {"tuner_type": "full"}),
    Job("axolotl", "lora", 2, "fp32", _ADAPTER),
    Job("axolotl", "full", 3, "fp32"),
    Job("arctic-training", "full", 2, "bf16"),
    Job("arctic-training", "sequence-parallel", 3, "bf16", _SPLIT_SEQUENCES, untiled_upstream=True),
    Job("sentence-transformers", "pretrained", 2, "fp32", {"learning_rate": 1e-4}, model=_MINI_LM),
    # At stage 3 upstream's export holds empty tensors.
    Job("sentence-transformers", "pretrained", 3, "fp32", {"learning_rate": 1e-4}, model=_MINI_LM, upstream_stage=2),
]
