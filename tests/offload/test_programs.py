"""The generated programs of tests/zero, with state offloaded at random."""

import dataclasses
import os
import random

import pytest
from offload.kit import ON_GPU, PLACES, on
from ranks import run_ranks
from zero.programs import check_all, generate

COUNT = int(os.environ.get("OFFLOAD_PROGRAMS", 10))


def offloaded(seed, world, folder):
    rng = random.Random(seed)
    program = generate(rng)
    for key in ("offload_optimizer", "offload_param"):
        program.zero[key] = {"device": rng.choice(["none", "cpu", "nvme"]), "nvme_path": str(folder)}
    program.zero["offload_optimizer"]["ratio"] = rng.choice([1, 1, 0.5])
    return dataclasses.replace(program, world=world, transport="collectives")


@pytest.mark.parametrize("place, world", PLACES)
def test_generated_programs_match_plain_pytorch(place, world, tmp_path):
    first = 1000 * (place == "delayed" or (ON_GPU and world > 1))
    programs = [offloaded(seed, world, tmp_path) for seed in range(first, first + COUNT)]
    run_ranks(on, place, check_all, programs, world=world)
