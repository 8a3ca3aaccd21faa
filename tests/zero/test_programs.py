import random

from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import run_ranks
from zero.programs import check_all, generate, run_many


@settings(max_examples=12)
@given(st.randoms(use_true_random=False).map(generate))
def test_a_generated_program_matches_plain_pytorch(program):
    run_ranks(check_all, [program], world=program.world)


def test_programs_that_follow_one_another_match_plain_pytorch():
    assert not list(run_many([generate(random.Random(seed)) for seed in range(48)]))
