"""The attention of AlphaFold's Evoformer."""

from deepspeed.ops.deepspeed4science.evoformer_attn import DS4Sci_EvoformerAttention

__all__ = ["DS4Sci_EvoformerAttention"]
