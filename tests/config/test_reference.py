"""The models against the manual, and against upstream."""

import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from deepspeed.runtime.config import DeepSpeedConfig, ParsedConfig
from deepspeed.runtime.config_utils import Status, key_of

ROOT = Path(__file__).parents[2]
PEER = ROOT / ".venv-peer/bin/python"


def test_the_manual_is_what_the_models_give():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(str(ROOT / "docs/generate_config.py"))["render"](), "run docs/generate_config.py"
    example = json.loads(re.search(r"```json(.*?)```", page, re.S)[1])
    assert DeepSpeedConfig(example, world_size=2).train_batch_size == 64


@pytest.mark.peer
@pytest.mark.skipif(not PEER.exists(), reason="upstream is not in .venv-peer")
def test_every_key_of_upstream_is_known_with_its_default(tmp_path):
    script = Path(__file__).with_name("peer_keys.py")
    subprocess.run([PEER, "-I", script, "keys.json"], cwd=tmp_path, check=True, capture_output=True)
    theirs = json.loads((tmp_path / "keys.json").read_text())
    assert len(theirs) > 200
    sections, unknown, different = dict(ParsedConfig.sections()), [], {}
    for dotted, default in theirs.items():
        *path, key = dotted.split(".")
        section = sections[tuple(path)]
        if key not in section.spellings():
            unknown.append(dotted)
        elif default != "unchecked" and not section.subsection(name := section.spellings()[key]):
            field = section.model_fields[name]
            ours = field.get_default(call_default_factory=True)
            # "auto" is spelt None here, and nothing reads an idle key that has no default.
            unset = ours is None and (default == "auto" or key_of(field).status is Status.IDLE)
            if ours != default and str(ours).lower() != str(default).lower() and not unset:
                different[dotted] = ours, default
    assert (unknown, different) == ([], {})
