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
    def test(expected):
        check(family, tmp_path, expected, tensor_parallel=False)

    run(family, tmp_path, test)


def test_names_that_transformers_would_spoil_load_under_stage_3(tmp_path):
    """Its renaming of published files also matches the model's own name for the shared experts."""

    def test(expected):
        check("laguna", tmp_path, expected, tensor_parallel=False)

    run("laguna", tmp_path, test)


def test_experts_whose_conversion_reads_shapes_load_under_stage_3(tmp_path):
    def test(expected):
        check("qwen3_vl_moe", tmp_path, expected, tensor_parallel=False, expert_parallel=True)

    run("qwen3_vl_moe", tmp_path, test)


@pytest.mark.filterwarnings("error:.*whole activations")
@pytest.mark.parametrize(
    "family, halved",
    [
        ("bert", "bert.encoder.layer.0.output.dense.weight"),  # It has no plan, and is split by its names.
        ("modernbert", "model.layers.0.attn.Wqkv.weight"),  # So is this one, whose layers are fused.
        ("funnel", "funnel.encoder.blocks.0.0.ffn.linear_1.weight"),  # Only its MLPs have known names.
        ("llama4_text", "model.layers.0.feed_forward.experts.gate_up_proj"),  # Its experts are transposed.
    ],
)
def test_a_family_computes_on_split_activations(tmp_path, family, halved):
    def test(expected):
        model = check(family, tmp_path, expected, tensor_parallel=True)
        assert 2 * model.get_parameter(halved).numel() == expected.before[halved].numel()

    run(family, tmp_path, test)


@pytest.mark.parametrize("family", ["bloom", "codegen", "fsmt"], ids=["by-names", "by-its-plan", "by-an-assertion"])
def test_attention_that_cannot_be_split_runs_on_whole_activations(tmp_path, family):
    def test(expected):
        with pytest.warns(UserWarning, match="(attention|attn) and its like") as caught:
            check(family, tmp_path, expected, tensor_parallel=True)
        assert not any("mlp" in str(each.message) for each in caught)

    run(family, tmp_path, test)
