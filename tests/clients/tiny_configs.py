"""Makes a tiny config of any family of transformers: by rules on the settings' names, and then by a table."""

import inspect
import re
from pathlib import Path

import transformers as hf

VOCABULARY = 64
IMAGE_SIZE = 96
PATCH_SIZE = 8  # It is among the sizes below.
# Text is drawn from below this, so that the tokens that stand for images and the like can each have their own number.
FIRST_PLACEHOLDER = 40
# The value that a setting gets if one of these patterns is its whole name. The first match counts.
_SIZES = {
    VOCABULARY: ".*vocab_size vocab_size_per_layer_input codebook_size num_embeddings encoder_hash_byte_group_vocab",
    IMAGE_SIZE: "image_size crop_size",
    3 * PATCH_SIZE**2: "patch_embed_hidden_size",
    8: "head_dim d_kv d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank qk_nope_head_dim "
    "qk_rope_head_dim (moe|shared|shared_experts?|moe_shared_expert)_intermediate_size expert_ffn_hidden_size "
    "(linear|linear_key|linear_value|global|swa|cross|resampler)_head_dim hidden_size_per_layer_input num_mel_bins "
    "max_source_positions (ssm_)?state_size mamba_d_state (mamba_)?chunk_size mamba_n_heads patch_size",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size projection_dim word_embed_proj_dim lru_width "
    "(out|text|vision|audio|encoder|decoder|cross|projector|projection|downsample|moe)_hidden_size hidden_size_global "
    "mamba_d_ssm codebook_dim (vision_|projector_)?output_dim projector_input_dim pooler_output_size d_latents "
    "adapter_(in_dim|out_dim|input_size) mm_embed_dim output_proj_dims "
    "(base|latent|output|subsampling_conv|nemo_conv|post_conv_in|post_conv_mid|post_conv_out)_channels",
    24: ".*intermediate_size .*ffn_dim d_ff n_inner hidden_dim ffn_hidden_size dff intermediate_size_mlp mlp_dim",
    4: "(swa_)?num_attention_heads (swa_)?num_key_value_heads (linear_)?num_heads n_head n_heads attention_heads "
    "(en|de)coder_attention_heads linear_num_key_heads linear_num_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts rotary_dim num_conv_pos_embeddings num_conv_pos_embedding_groups "
    "num_query_tokens latent_query_num mm_tokens_per_image",
    2: "num_hidden_layers num_layers n_layer n_layers layers .*(en|de)coder_layers num_blocks depth num_filters "
    "num_experts_per_tok num_experts_per_token moe_k moe_topk num_self_attends_per_block",
    1: "n_group topk_group first_k_dense_replace",
}
# Some configs leave these unset, although their models cannot do without.
_NEEDED = ("num_experts_per_tok", "num_key_value_heads", "n_routed_experts", "n_group", "topk_group", "vocab_size")
# Lists with an entry for each stage of a pyramid, and the value of every entry.
_STAGES = {"conv_dim": 32, "hidden_sizes": 32, "embed_dim": 32, "intermediate_size": 24, "moe_intermediate_size": 8}
_STAGES |= {"depths": 1, "channel_multiplier": 1, "num_heads": 2, "num_attention_heads": 2}
# Lists of the layers whose outputs are used.
_TAPS = "deepstack_visual_indexes global_attn_indexes fullatt_block_indexes vision_feature_layer"

_HEAD = {"head_dim": 8}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_IMAGE_CODES = {"vocabulary_map": {"<image>": VOCABULARY - 1}}
_ONE_TILE = {"image_grid_pinpoints": [[IMAGE_SIZE, IMAGE_SIZE]]}
_VISION_START = {"vision_start_token_id": FIRST_PLACEHOLDER}
_WINDOW = {"window_size": 3, "patch_size": 4}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4}
# What the rules cannot know, by the type of a config or of a part of one.
_SETTINGS = {
    "apertus1p5": {"image_token_offset": 64, "audio_token_offset": 128, "text_config": {"vocab_size": 192}},
    "aria": {"projector_patch_to_query_dict": {(IMAGE_SIZE // PATCH_SIZE) ** 2: 4}},
    "audio-spectrogram-transformer": {"max_length": 16},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "bit": {"num_groups": 2},
    "chameleon": _IMAGE_CODES,
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**_ROTARY, "mrope_section": [1, 1, 2]}}},
    "cvt": {"depth": [1, 2, 3]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [32, 32]},
    "dia": {"delay_pattern": [0], "decoder_config": {"num_channels": 1}},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    "donut-swin": _WINDOW,
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 2},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "emu3": _IMAGE_CODES,
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "florence_vision": {"num_groups": [2] * 4},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 8}},
    "funnel": {"block_sizes": [1, 1]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_unified_vision": {"pooling_kernel_size": 1},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {
        **_ONE_TILE,
        "vision_config": {"hidden_size": 64},
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [1],
    },
    "granite_speech_encoder": {"hidden_dim": 32},
    "granite_speech_plus_encoder": {"hidden_dim": 32},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hgnet_v2": {"stage_in_channels": [48, 32, 32, 32], "stage_mid_channels": [8] * 4, "stage_out_channels": [32] * 4},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "hunyuan_vl_text": _HEAD,
    "idefics": {"additional_vocab_size": 0, "cross_layer_interval": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "head_dim": 16,
        "index_layers": [1],
        "index_num_heads": 1,
        "mlp_only_layers": [0],
        "kv_source_layers": [0, 1],
    },
    "levit": {"architectures": ["LevitForImageClassification"], "patch_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_vision_model": {"intermediate_size": 128},
    "llava_next": _ONE_TILE,
    "llava_next_video": _ONE_TILE,
    "llava_onevision": _ONE_TILE,
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": _HEAD,
    "mistral4": {"head_dim": 16},
    "mistral_large4_text": {"kv_source_layers": [0, 1]},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 64, "num_global_layers": 1},
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilevitv2": {"width_multiplier": 0.25, "patch_size": 1},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_glimmer": {"out_hidden_size": 128},
    "muse_spark": {"out_hidden_size": 128, "audio_config": {"num_hidden_layers": 4}},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "neomme": {"head_dim": 16},
    "perceiver": {"max_position_embeddings": 8},
    "qwen2_5_omni_thinker": _VISION_START,
    "qwen3_omni_moe_thinker": _VISION_START,
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 2},
    "reformer": {"is_decoder": True, "axial_pos_shape": [2, 4], "axial_pos_embds_dim": [16, 16], "hash_seed": 0},
    "step3p5": {"sliding_window": 4},
    "swin": _WINDOW,
    "textnet": {"stem_out_channels": 32},
    "unlimited_ocr_sam_vision_model": {"downsample_channels": [32, 32]},
    "voxtral_encoder": {"intermediate_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family):
    return hf.AutoConfig.for_model(family, **_shrunk(hf.AutoConfig.for_model(family), {}))


def source_has(config_class, text):
    folder = Path(inspect.getfile(config_class)).parent
    return any(text in path.read_text(encoding="utf-8") for path in folder.glob("modeling_*.py"))


def _shrunk(config, placeholders):
    """The arguments that make a small config of this kind, for a model that draws nothing at random.

    placeholders: the new number of each special token, by its old one or else its name. All parts share them.
    """
    arguments = _two_layers(config)
    for name, value in vars(config).items():
        value = arguments.get(name, value)
        if value is None and name == "vision_config" and f"{config.model_type}_vision" in hf.CONFIG_MAPPING:
            value = hf.AutoConfig.for_model(f"{config.model_type}_vision")
        if isinstance(value, hf.PreTrainedConfig):
            arguments[name] = {"model_type": value.model_type, **_shrunk(value, placeholders)}
        elif name.endswith(("_token_id", "_token_index", "_patch_id")) and type(value) is int:
            arguments[name] = _token(name, value, placeholders)
        elif value is None and re.fullmatch("(image|audio|video)_token_(id|index)", name):
            arguments[name] = _token(name, name, placeholders)
        elif (small := _small(name, value)) is not None:
            arguments[name] = small
        elif name == "rope_parameters" and value and "rope_theta" in value and _has_three_axes(config):
            arguments[name] = {**value, "mrope_section": [1, 1, 2], "partial_rotary_factor": 1.0}
    return _merged(arguments, _SETTINGS.get(config.model_type, {}))


def _merged(arguments, settings):
    merged = dict(arguments)
    for name, value in settings.items():
        is_part = isinstance(value, dict) and "model_type" in merged.get(name, {})
        merged[name] = _merged(merged[name], value) if is_part else value
    return merged


def _two_layers(config):
    """Cuts each list with an entry for every layer down to two layers, of different kinds if there are such."""
    count = vars(config).get("num_hidden_layers")
    lists = {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == count}
    if not lists or count <= 4:  # A short list of that length is more likely to describe stages.
        return {}
    kinds = lists.get("layer_types") or next(iter(lists.values()))
    second = max((index for index, kind in enumerate(kinds) if kind != kinds[0]), default=count - 1)
    return {name: [value[0], value[second]] for name, value in lists.items()}


def _token(name, value, placeholders):
    if name.startswith(("pad", "bos", "eos", "decoder")):
        return min(value, 2)
    return placeholders.setdefault(value, max(FIRST_PLACEHOLDER, VOCABULARY - 1 - len(placeholders)))


def _small(name, value):
    """A setting's tiny value, or None if it keeps its own."""
    if type(value) is int or (value is None and name in _NEEDED):
        return next((size for size, names in _SIZES.items() if re.fullmatch(names.replace(" ", "|"), name)), None)
    if type(value) is float and any(word in name for word in ("drop", "jitter", "mask_time_prob")):
        return 0.0
    if name == "use_cache":
        return False
    if not isinstance(value, list | tuple) or not value:
        return None
    if name in _TAPS.split():
        return [1]
    if name == "image_size":
        return [IMAGE_SIZE] * len(value)
    return [_STAGES[name]] * len(value) if name in _STAGES else None


def _has_three_axes(config):
    """Whether its rotary table is divided among time, height and width, in sections that must fit the head's size."""
    return source_has(type(config), "mrope_section")
