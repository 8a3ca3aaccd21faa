"""Writes the tiny models and the data that the jobs train on. All of it is seeded."""

import json
import random
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

STEPS = 4
RANKS = 2
MICRO_BATCH = 2
ACCUMULATION = 2
ROWS = STEPS * RANKS * MICRO_BATCH * ACCUMULATION

_WORDS = ["red", "green", "blue", "stone", "river", "cloud", "fox", "owl", "runs", "sleeps", "under", "beside"]
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOKENS = [*_SPECIAL.values(), "<image>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
_SIZES: dict[str, Any] = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_IDS: dict[str, Any] = {"vocab_size": len(_TOKENS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def write_json(path: Path, value: Any) -> str:
    """Returns the path, for a command line. A JSON file is also a YAML file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1, default=str))
    return str(path)


def write_inputs(folder: Path) -> None:
    """Makes the models `llama` and `llava`, and the data sets `text` and `pictures`."""
    torch.manual_seed(0)
    text = transformers.LlamaConfig(**_SIZES, **_IDS, num_key_value_heads=2, max_position_embeddings=256)
    _save(transformers.AutoModelForCausalLM.from_config(text), folder / "llama")
    vision = transformers.CLIPVisionConfig(**_SIZES, image_size=8, patch_size=4)
    both = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=_TOKENS.index("<image>"), image_seq_length=4
    )
    _save(transformers.AutoModelForImageTextToText.from_config(both), folder / "llava")
    _write_processor(folder / "llava")
    _write_data(folder)


def download(name: str, folder: str) -> None:
    """Fetches a model with its tokenizer and its settings, but not its copies in other formats."""
    huggingface_hub.snapshot_download(name, local_dir=folder, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def _save(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(_TOKENS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_TOKENS[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    # Written by hand, since each framework reads it with another release of transformers.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT, **_SPECIAL}
    write_json(folder / "tokenizer_config.json", settings)


def _write_processor(folder: Path) -> None:
    images = {"image_processor_type": "CLIPImageProcessor", "size": 8, "crop_size": 8}
    write_json(folder / "preprocessor_config.json", images)
    tokens = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    write_json(folder / "processor_config.json", {"processor_class": "LlavaProcessor", **tokens})


def _write_data(folder: Path) -> None:
    draw = random.Random(0)
    texts = []
    pictures = []
    for index in range(ROWS):
        question, answer, worse = (" ".join(draw.choices(_WORDS, k=draw.randint(2, 5))) for _ in range(3))
        texts.append({"instruction": question, "input": "", "output": answer, "rejected": worse})
        path = folder / f"{index}.png"
        Image.frombytes("RGB", (8, 8), draw.randbytes(192)).save(path)
        # Most rows have no picture, so that the ranks' batches differ in kind.
        images = [] if index % 3 else [str(path)]
        pictures.append({"instruction": "<image>" * len(images) + question, "output": answer, "images": images})
    write_json(folder / "text" / "train.json", texts)
    write_json(folder / "pictures" / "train.json", pictures)
