"""Follows the pages that teach as a reader would: it writes their files and runs their commands."""

import logging
import os
import re
import runpy
import shlex
import shutil
import sys
import threading
import time
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
from ranks import RankFailed, run_ranks
from virtual_time import RankClocks

from deepspeed.utils import logger

DOCS = Path(__file__).resolve().parents[1] / "docs"


def apply(diff, script):
    """Each block of changes is one hunk, whose old lines occur once in the script."""
    lines = diff.splitlines()
    old = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("+"))
    new = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("-"))
    assert script.read_text().count(old) == 1, f"{script.name} does not have exactly one of:\n{old}"
    script.write_text(script.read_text().replace(old, new))


def run(words, script_flags):
    """The ranks are forked, which takes milliseconds where the launcher's would import torch for seconds."""

    def script(arguments):
        sys.argv = arguments
        # The logger is as a new process would have it, whatever earlier tests did and whenever it was imported.
        logger.setLevel(logging.INFO)
        logger.handlers[0].setStream(sys.stderr)
        runpy.run_path(arguments[0], run_name="__main__")

    def rank():
        script([words[3], f"--local_rank={os.environ['LOCAL_RANK']}", *words[4:], *script_flags])

    def installed_command():
        sys.argv = words
        [command] = entry_points(group="console_scripts", name=words[0])
        assert not command.load()()

    if words[:2] == ["deepspeed", "--num_gpus"]:
        run_ranks(rank, world=int(words[2]), start=False)
    elif words[0] == "python":
        run_ranks(script, words[1:], world=1, start=False)
    elif words[0] == "cp":
        shutil.copy(*words[1:])
    else:
        run_ranks(installed_command, world=1, start=False)


def follow(page, script_flags=(), run=run):
    """Runs each command of a page in the current folder, and then yields the lines that the page shows for it."""
    text = (DOCS / page).read_text(encoding="utf-8")
    for block in re.finditer(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        kind, body = block.groups()
        if kind in ("python", "json"):
            file = Path(re.findall(r"Save this as `(.+?)`", text[: block.start()])[-1])
            file.write_text(body)
        elif kind == "diff":
            apply(body, file)
        elif kind == "console":
            for entry in body.replace("\\\n", "").split("$ ")[1:]:
                command, *shown = entry.splitlines()
                run(shlex.split(command), script_flags)
                yield shown


def shows(printed, line):
    """Three dots in a page's line stand for anything."""
    return re.search(".*".join(map(re.escape, line.split("..."))), printed)


def losses(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", text)}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")  # The pages show what CPU ranks print.


def test_the_tutorial_prints_what_it_shows_and_ends_with_plain_pytorchs_weights(capfd):
    plain = None
    for shown in follow("tutorial.md"):
        plain = plain or Path("train.py").read_text()
        printed = "".join(capfd.readouterr())
        for line in shown:
            if expected := losses(line):
                assert {step: losses(printed)[step] for step in expected} == pytest.approx(expected, abs=2e-3)
            else:
                assert shows(printed, line), printed

    def compare():
        names = {}
        exec(plain.replace("range(30)", "range(60)"), names)
        exported = names["make_model"]()
        exported.load_state_dict(torch.load("exported/pytorch_model.bin"))
        x, _ = names["make_batch"](100)
        torch.testing.assert_close(exported(x), names["model"](x), atol=1e-3, rtol=0)

    run_ranks(compare, world=1, start=False)


def test_the_how_to_for_trainer_trains_resumes_and_exports():
    import peft
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    _ = transformers.Trainer, transformers.GPT2LMHeadModel  # Imported once, ahead of the forks.
    # transformers prefers a folder to a name on the Hub, so a tiny model stands in for the page's.
    base = "distilbert/distilgpt2"
    shutil.copy(DOCS / "trainer.md", "train.txt")

    def make_model():
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train(["train.txt"], vocab_size=300, special_tokens=["<end>"], show_progress=False)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(base)
        sizes = {"vocab_size": 300, "n_positions": 128, "n_embd": 16, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(base)

    def load(folder):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        return model

    def compare():
        start = load(base).state_dict()
        trained = load("run").state_dict()
        assert not any(torch.equal(trained[name], start[name]) for name in start)
        for folder in ("resumed", "fp32"):
            torch.testing.assert_close(load(folder).state_dict(), trained, atol=0, rtol=0)
        merged = peft.PeftModel.from_pretrained(load(base), "adapter").merge_and_unload().state_dict()
        changed = {name for name in start if not torch.equal(merged[name], start[name])}
        assert changed == {name for name in start if re.search(r"\.c_\w+\.weight", name)}

    run_ranks(make_model, world=1, start=False)
    assert len(list(follow("trainer.md", ["--use_cpu", "--ddp_backend", "gloo"]))) == 5
    assert not Path("resumed/checkpoint-2").exists(), "the second run began at the start"
    run_ranks(compare, world=1, start=False)


def test_it_does_not_fit_finds_a_remedy_and_its_changes_leave_the_loss_alone(capfd):
    import transformers

    _ = transformers.LlamaForCausalLM  # Imported once, ahead of the forks.

    def run_and_show_errors(words, flags):
        try:
            run(words, flags)
        except RankFailed as error:
            print(error)

    pages = list(zip(follow("does-not-fit.md", run=run_and_show_errors), iter(capfd.readouterr, None), strict=False))
    assert len(pages) == 4 and "quantized_optimizer_states" in Path("ds_config.json").read_text()
    for shown, printed in pages[:2]:
        assert all(shows(printed.out, line) for line in shown), printed.out
    for [line], printed in pages[2:]:
        assert losses(printed.out) == pytest.approx(losses(line), abs=0.02), printed.out


def test_it_is_slow_finds_the_late_rank_and_then_the_gathers(capfd):
    def run_on_virtual_clocks(words, _):
        """Compute takes no time here, and a piece of a collective takes a millisecond."""
        clocks = RankClocks(int(words[2]))
        clocks.transfer_ms = 1

        def rank():
            clocks.install()
            sleep = time.sleep
            time.sleep = lambda seconds: clocks.advance(500) if seconds == 0.5 else sleep(seconds)
            runpy.run_path(words[3], run_name="__main__")

        run_ranks(rank, world=int(words[2]), start=False)

    pages = list(zip(follow("slow.md", run=run_on_virtual_clocks), iter(capfd.readouterr, None), strict=False))
    assert len(pages) == 2
    for shown, printed in pages:
        assert all(shows(printed.out, line) for line in shown), printed.out


def test_it_hangs_shows_the_stacks_and_the_call_that_a_rank_skips(capfd):
    def run_until_reported(words, _):
        log = Path("log")

        def stop_once_reported():
            while "batches.get()" not in log.read_text():
                time.sleep(0.05)
            os._exit(0)

        def rank():
            os.environ.update(word.split("=") for word in words if "=" in word)
            logger.addHandler(logging.FileHandler(log))
            threading.Thread(target=stop_once_reported, daemon=True).start()
            runpy.run_path(words[-1], run_name="__main__")

        log.write_text("")
        try:
            run_ranks(rank, start=False, may_die=True)
        except RankFailed as error:
            print(error)
        print(log.read_text())

    pages = list(zip(follow("hangs.md", run=run_until_reported), iter(capfd.readouterr, None), strict=False))
    assert len(pages) == 3 and Path("checkpoints/latest").read_text() == "global_step2"
    for shown, printed in pages:
        assert all(shows(printed.out, line.removeprefix("... ")) for line in shown), printed.out
