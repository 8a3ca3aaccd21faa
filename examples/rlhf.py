"""Train a tiny language model by PPO, with an actor, a reference and a critic under ZeRO-3. Needs transformers.

deepspeed --num_gpus 2 examples/rlhf.py

The tokens are the ten digits. A rule stands in for the reward model: it pays for each digit that is one more than
the last, so the actor learns to count on from its prompt. A random actor earns 0.1 a token, and a perfect one 1.
"""

import argparse

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForTokenClassification

import deepspeed
from deepspeed import comm

BATCH, PROMPT, ANSWER = 32, 2, 6
EPOCHS, CLIP, KL_PRICE, DISCOUNT = 2, 0.2, 0.02, 0.5
SIZES = {"vocab_size": 10, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
FROZEN = {
    "train_micro_batch_size_per_gpu": BATCH,
    # At the default threshold, nothing in so small a model would be sharded.
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
TRAINED = {**FROZEN, "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}}}


def make_engine(kind: type[nn.Module], config: dict) -> deepspeed.DeepSpeedEngine:
    torch.manual_seed(0)  # So the actor starts as the reference.
    model = kind(LlamaConfig(**SIZES, eos_token_id=None, num_labels=1, classifier_dropout=0.0))
    return deepspeed.initialize(model=model, config=config)[0]


def outputs(engine: nn.Module, ids: Tensor) -> Tensor:
    """At each position from which a token of the answer was drawn."""
    return engine(ids, use_cache=False).logits[:, PROMPT - 1 : -1]


def log_probs(policy: nn.Module, ids: Tensor) -> Tensor:
    return outputs(policy, ids).log_softmax(-1).gather(-1, ids[:, PROMPT:, None]).squeeze(-1)


def score(ids: Tensor) -> Tensor:
    return (ids[:, PROMPT:] == (ids[:, PROMPT - 1 : -1] + 1) % 10).float()


def discounted(rewards: Tensor) -> Tensor:
    steps = torch.arange(ANSWER, device=rewards.device)
    return rewards @ (DISCOUNT ** (steps[:, None] - steps)).tril()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=25, help="default: %(default)s")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    actor = make_engine(LlamaForCausalLM, {**TRAINED, "hybrid_engine": {"enabled": True}})
    reference = make_engine(LlamaForCausalLM, FROZEN).eval()
    critic = make_engine(LlamaForTokenClassification, TRAINED)
    torch.manual_seed(1 + comm.get_rank())

    for step in range(1, args.steps + 1):
        prompts = torch.randint(10, (BATCH, PROMPT), device=actor.device)
        actor.eval()
        with torch.no_grad():
            ids = actor.generate(prompts, max_new_tokens=ANSWER, do_sample=True)
            old = log_probs(actor, ids)
            drift = old - log_probs(reference, ids)
            returns = discounted(score(ids) - KL_PRICE * drift)
            advantages = returns - outputs(critic, ids).squeeze(-1)

        actor.train()
        for _ in range(EPOCHS):
            ratio = (log_probs(actor, ids) - old).exp()
            actor.backward(-torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean())
            actor.step()
            critic.backward(nn.functional.mse_loss(outputs(critic, ids).squeeze(-1), returns))
            critic.step()

        comm.all_reduce(means := torch.stack([score(ids).mean(), drift.mean()]) / comm.get_world_size())
        if comm.get_rank() == 0:
            print(f"step {step}: reward {means[0]:.2f}, KL {means[1]:.2f}, sample {ids[0].tolist()}", flush=True)
    comm.destroy_process_group()


if __name__ == "__main__":
    main()
