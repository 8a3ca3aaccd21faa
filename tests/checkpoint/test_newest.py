"""With `load_universal` left on, a load takes the newer of what `latest_universal` and `latest` name."""

import os
import shutil

import pytest
from checkpoint import kit
from ranks import run_ranks

from deepspeed.checkpoint import ds_to_universal


def converted(folder, steps):
    engine = kit.train(kit.make_engine(2), steps)
    engine.save_checkpoint(folder, "source")
    arguments = [f"--input_folder={folder}/source", f"--output_folder={folder}/universal"]
    ds_to_universal.main(ds_to_universal.parse_arguments(arguments))
    return engine


def make_older(path):
    os.utime(path, (1, 1))


def loaded_tag(folder, tag=None):
    path, _ = kit.make_engine(2, checkpoint={"load_universal": True}).load_checkpoint(folder, tag)
    return os.path.relpath(path, folder).split(os.sep)[0]


@pytest.mark.parametrize("older", ["latest", "latest_universal"])
def test_a_save_with_more_steps_wins_whatever_times_a_copy_has_given_the_files(tmp_path, older):
    def body():
        kit.train(converted(tmp_path, 1), 2).save_checkpoint(tmp_path, "later")
        make_older(tmp_path / older)
        assert loaded_tag(tmp_path) == "later"
        assert loaded_tag(tmp_path, "universal") == "universal"
        shutil.rmtree(tmp_path / "universal")
        assert loaded_tag(tmp_path) == "later"

    run_ranks(body, world=1)


def test_a_later_save_wins_when_the_run_counts_its_steps_anew(tmp_path):
    def body():
        converted(tmp_path, 3)
        make_older(tmp_path / "latest_universal")
        kit.train(kit.make_engine(2), 1).save_checkpoint(tmp_path, "later")
        assert loaded_tag(tmp_path) == "later"

    run_ranks(body, world=1)


def test_a_conversion_wins_over_its_source(tmp_path):
    def body():
        converted(tmp_path, 1)
        make_older(tmp_path / "latest")
        assert loaded_tag(tmp_path) == "universal"
        shutil.rmtree(tmp_path / "source")
        make_older(tmp_path / "latest_universal")
        assert loaded_tag(tmp_path) == "universal"

    run_ranks(body, world=1)
