"""sentence-transformers has no command line, so this is its user's script: `train_embeddings.py SETTINGS.json`."""

import json
import sys
from pathlib import Path

from datasets import load_dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

settings = json.loads(Path(sys.argv[1]).read_text())
model = SentenceTransformer(settings.pop("model"), device="cpu")
pairs = load_dataset(settings.pop("data"), split="train").select_columns(["instruction", "output"])
arguments = SentenceTransformerTrainingArguments(**settings)
trainer = SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model))
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_model()
