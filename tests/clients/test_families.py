"""The families of transformers that once failed in the sweep of families.py."""

import pytest
from clients.families import check, kind_of, reference
from ranks import run_ranks
from transformers import CONFIG_MAPPING


def run(family, folder, test):
    kind_of(family)._model_mapping[CONFIG_MAPPING[family]]  # Imported once, ahead of the forks.
    [expected] = run_ranks(reference, family, folder, world=1, start=False)
    run_ranks(test, expected)


@pytest.mark.parametrize("family", ["whisper", "rwkv"])
def test_initialisers_that_read_shapes_load_under_stage_3(tmp_path, family):
    run(family, tmp_path, lambda expected: check(family, tmp_path, expected, tensor_parallel=False))


@pytest.mark.filterwarnings("error:.*whole activations")
def test_a_family_without_a_plan_is_split_by_its_names(tmp_path):
    run("bert", tmp_path, lambda expected: check("bert", tmp_path, expected, tensor_parallel=True))


def test_attention_that_cannot_be_split_runs_on_whole_activations(tmp_path):
    def test(expected):
        with pytest.warns(UserWarning, match="self_attention and its like") as caught:
            check("bloom", tmp_path, expected, tensor_parallel=True)
        assert not any("mlp" in str(each.message) for each in caught)

    run("bloom", tmp_path, test)
