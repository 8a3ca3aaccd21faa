import os

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
import transformers
from clients.common import CONFIGS, alone, model_class

import deepspeed

# Loaded once here, and not again in each rank.
_ = deepspeed.initialize, transformers.Trainer, transformers.Seq2SeqTrainer
_ = transformers.LlamaForCausalLM, transformers.MixtralForCausalLM, transformers.T5ForConditionalGeneration


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A folder with one saved model for each of CONFIGS."""
    folder = tmp_path_factory.mktemp("pretrained")

    @alone
    def save():
        for name, config in CONFIGS.items():
            torch.manual_seed(0)
            model = model_class(config).from_config(config)
            for param in model.parameters():  # Away from the initial values, which a failed load would leave.
                param.data += 0.1 * torch.randn_like(param)
            model.save_pretrained(folder / name)

    save()
    return folder
