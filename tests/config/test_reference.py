"""The models against the manual. tests/test_drift.py compares them with upstream."""

import json
import re
import runpy
from pathlib import Path

from deepspeed.runtime.config import DeepSpeedConfig

ROOT = Path(__file__).parents[2]


def test_the_manual_is_what_the_models_give():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(str(ROOT / "docs/generate_config.py"))["render"](), "run docs/generate_config.py"
    example = json.loads(re.search(r"```json(.*?)```", page, re.S)[1])
    assert DeepSpeedConfig(example, world_size=2).train_batch_size == 64
