"""The examples, as a user starts them, at a tiny size and with no download."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from ranks import free_port, run_ranks
from torch.utils.data import DistributedSampler

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TEXT = topics["assignment"][:400]


def launch(script, *arguments, cwd):
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_gpus", 2, "--master_port", free_port()]
    command = [str(word) for word in (*launcher, EXAMPLES / script, *arguments)]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)}


def complaint(script, arguments, capsys):
    """What a script says as it refuses its arguments."""

    def run():
        sys.argv = [script, *map(str, arguments)]
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        assert stop.value.code
        return f"{stop.value.code} {capsys.readouterr().err}"

    return run_ranks(run, world=1)[0]


def test_train_learns_resumes_and_writes(tmp_path):
    output = launch("train.py", "--steps", 12, cwd=tmp_path)
    seen = losses(output)
    assert list(seen) == [1, 6, 12]
    assert seen[1] - 1 > seen[6] > seen[12]
    assert re.search(r"Resumed from \S+global_step6\S* at step 6", output)
    assert output.count("Sample: The ") == 1
    assert (tmp_path / "output/train/latest").read_text().strip() == "global_step12"


def test_train_refuses_bad_arguments(capsys):
    assert "--steps must be at least 2" in complaint("train.py", ["--steps", 1], capsys)
    assert "is a file" in complaint("train.py", ["--output", __file__], capsys)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A folder with a tiny GPT-2, whose head is tied to its embedding, and a text."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("pretrained")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=300, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(folder)
    torch.manual_seed(0)
    # The matrices are large enough to be sharded, and the norms and biases are not. Dropout is on by default.
    config = GPT2Config(vocab_size=4000, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder


def plain_finetune(name, text, steps, length, batch_size, lr):
    """One process, on the batches of both ranks together."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text).input_ids)
    sequences = tokens[: len(tokens) // length * length].view(-1, length)
    samplers, batches = [DistributedSampler(sequences, 2, rank) for rank in range(2)], []
    while len(batches) < steps:
        order = torch.tensor([list(sampler) for sampler in samplers])
        batches += [rows.flatten() for rows in order.split(batch_size, dim=1) if rows.shape[1] == batch_size]
        for sampler in samplers:
            sampler.set_epoch(sampler.epoch + 1)
    optimizer, seen = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.01), {}
    for step, rows in enumerate(batches[:steps], 1):
        loss = model(sequences[rows], labels=sequences[rows]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seen[step] = loss.item()
    return model, seen, sequences


def test_finetune_matches_plain_pytorch(pretrained, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sizes = ["--steps", 8, "--length", 16, "--lr", 1e-3, "--check"]
    output = launch("finetune.py", "--model", pretrained, "--data", pretrained / "text.txt", *sizes, cwd=tmp_path)
    expected, expected_losses, sequences = plain_finetune(pretrained, TEXT, steps=8, length=16, batch_size=2, lr=1e-3)
    assert len(sequences) < 8 * 4, "the run must reach a second epoch"
    assert losses(output) == pytest.approx(expected_losses, abs=1e-4)
    assert "All 8 losses equal plain PyTorch's" in output

    saved, report = AutoModelForCausalLM.from_pretrained(tmp_path / "output/finetune", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(saved(sequences).logits, expected(sequences).logits, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "output/finetune")(TEXT).input_ids[:16] == sequences[0].tolist()


@pytest.mark.parametrize(
    "options, is_checked",
    [([], True), (["--bf16"], True), (["--no-check"], False), (["--model", "distilbert/distilgpt2"], False)],
    ids=["defaults", "bf16", "no-check", "named-model"],
)
def test_finetune_needs_no_model_or_text(options, is_checked, pretrained, tmp_path, capfd, monkeypatch):
    # transformers prefers a folder to a name on the Hub, so the tiny model stands in for the default one.
    monkeypatch.chdir(tmp_path)
    Path("distilbert").mkdir()
    Path("distilbert/distilgpt2").symlink_to(pretrained)

    def run():
        sys.argv = ["finetune.py", "--steps", "3", "--length", "16", *options]
        runpy.run_path(str(EXAMPLES / "finetune.py"), run_name="__main__")

    run_ranks(run)
    output = capfd.readouterr().out
    assert list(losses(output)) == [1, 2, 3]
    assert ("All 3 losses equal plain PyTorch's" in output) == is_checked


@pytest.mark.parametrize("wrong", [2.01, float("nan")])
def test_finetune_check_names_the_first_loss_that_differs(wrong):
    compare = runpy.run_path(str(EXAMPLES / "finetune.py"))["compare"]
    with pytest.raises(SystemExit, match="the loss of step 2 is .*, but plain PyTorch's is 2.00000"):
        compare([3.0, wrong, 0.0], [3.0, 2.0, 1.0], tolerance=1e-3)


def test_finetune_refuses_bad_input(pretrained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("utf16.txt").write_text(TEXT, encoding="utf-16")
    good = ["--model", pretrained, "--data", pretrained / "text.txt", "--length", 16]
    for change, message in [
        (["--data", "absent.txt"], "absent.txt: No such file"),
        (["--data", "utf16.txt"], "utf16.txt is not UTF-8"),
        (["--data", "empty.txt"], "empty.txt has 0 tokens, but one step takes 32"),
        (["--model", tmp_path], "cannot load the model"),
        (["--output", pretrained], "weights would be lost"),
        (["--output", "empty.txt"], "empty.txt: File exists"),
        (["--length", 33], "at most 32 tokens"),
        (["--lr", "nan"], "--lr must be above 0"),
    ]:
        assert message in complaint("finetune.py", good + change, capsys)


def test_every_kind_of_parallelism_prints_the_same_losses(capfd):
    def run():
        for kind in ("zero", "tensor", "tiled", "hierarchical", "sequence"):
            sys.argv = ["parallel.py", kind]
            runpy.run_path(str(EXAMPLES / "parallel.py"), run_name="__main__")

    run_ranks(run, world=4)
    runs = torch.tensor([float(loss) for loss in re.findall(r"loss ([\d.]+)", capfd.readouterr().out)]).view(5, 10)
    torch.testing.assert_close(runs, runs[0].expand(5, 10), atol=2e-3, rtol=0)
    assert runs[0, -1] < runs[0, 0] - 1


@pytest.mark.parametrize("script, option", [("pipeline.py", "--stages"), ("experts.py", "--ep_size")])
def test_stages_and_ep_size_do_not_change_the_losses(script, option, capfd):
    def run():
        for size in "12":
            sys.argv = [script, option, size]
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    run_ranks(run)
    runs = torch.tensor([float(loss) for loss in re.findall(r"loss ([\d.]+)", capfd.readouterr().out)]).view(2, 10)
    torch.testing.assert_close(runs[0], runs[1], atol=2e-3, rtol=0)
    assert runs[0, -1] < runs[0, 0] - 1
