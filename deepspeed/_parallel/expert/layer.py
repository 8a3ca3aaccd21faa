"""The mixture-of-experts layer."""

from torch import Tensor, nn

from deepspeed._comm import groups
from deepspeed._comm.experts import group_name
from deepspeed._comm.grid import Grid
from deepspeed._paths import pickled_as

from .experts import Experts, first_output
from .gating import TopKGate
from .joining import join_experts
from .sharded_moe import MOELayer


@pickled_as("deepspeed.moe.layer")
class MoE(nn.Module):
    """Sends each token to `k` of `num_experts` copies of `expert`, which are divided among `ep_size` ranks.

    See docs/experts.md.

    Args:
        hidden_size: The number of features of a token.
        expert: A module from (tokens, features) to the same shape.
        num_experts: The number of experts on all ranks together.
        ep_size: The number of ranks among which they are divided. It must divide `num_experts`.
        k: How many experts each token goes to.
        capacity_factor: An expert takes at most this multiple of its even share of a rank's routes.
        eval_capacity_factor: The same, in evaluation.
        min_capacity: The least capacity of an expert, in tokens.
        use_residual: Learn a mix of the output and of `expert` itself, as a dense layer.
        noisy_gate_policy: In training, "Jitter" scales the gate's input by up to 1%, and "RSample" samples the experts.
        drop_tokens: If false, experts have no capacity.
        use_rts: With `k` of 1, a full expert keeps a random choice of tokens, and not the first.
        use_tutel, enable_expert_tensor_parallelism: Hints without effect.
        top2_2nd_expert_sampling: With `k` of 2, sample the second expert by its score.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(expert, nn.Module):
            raise TypeError(f"expert must be an instance of torch.nn.Module, not {expert!r}")
        if ep_size < 1 or num_experts < 1 or num_experts % ep_size:
            raise ValueError(f"ep_size is {ep_size}, which does not divide num_experts ({num_experts})")
        self.num_experts = num_experts
        self.ep_size = ep_size
        self.num_local_experts = num_experts // ep_size
        self.use_residual = use_residual
        self.expert_group_name = group_name(ep_size)
        self.enable_expert_tensor_parallelism = enable_expert_tensor_parallelism
        gate = TopKGate(
            hidden_size,
            num_experts,
            k,
            capacity_factor,
            eval_capacity_factor,
            min_capacity,
            noisy_gate_policy,
            drop_tokens,
            use_rts,
            top2_2nd_expert_sampling=top2_2nd_expert_sampling,
        )
        self.deepspeed_moe = MOELayer(gate, Experts(expert, self.num_local_experts, ep_size=ep_size))
        if use_residual:
            self.mlp = expert
            self.coefficient = nn.Linear(hidden_size, 2)

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """Collective. Make the process groups, for use without an engine; `initialize` does it by itself.

        Args:
            use_data_before_expert_parallel_: Give neighbouring ranks the same experts, and not different ones.
        """
        join_experts(self, groups.grid or Grid.of(groups.behind(groups.mpu)), use_data_before_expert_parallel_)

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the output, the auxiliary loss, and the number of this rank's tokens that chose each expert.

        Args:
            hidden_states: Any shape, with the features last.
            used_token: One flag for each token. Those marked 0 go to no expert.
        """
        layer = self.deepspeed_moe
        result = layer(hidden_states, used_token)
        # A subclass may have put a layer here that was built in upstream's way.
        output, aux_loss, counts = result if isinstance(result, tuple) else (result, layer.l_aux, layer.exp_counts)
        if self.use_residual:
            routed, dense = self.coefficient(hidden_states).softmax(-1).split(1, -1)
            output = output * routed + first_output(self.mlp(hidden_states)) * dense
        return output, aux_loss, counts
