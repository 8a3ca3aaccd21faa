"""Finds a batch for a tiny model of transformers, with an image or a sound in it if the model takes one.

A config does not say how its processor lays out an image, but there are only a few ways. So each is tried in turn.
"""

import inspect

import torch
from clients.tiny_configs import FIRST_PLACEHOLDER, IMAGE_SIZE, PATCH_SIZE

ROWS = 2
_LENGTH = 8
_SIDE = 4  # An image that comes as a list of patches has this many in each row and column.
_IMAGE_TOKENS = ("image_token_id", "image_token_index", "image_patch_id", "video_token_index")
_AUDIO_TOKENS = ("audio_token_id", "audio_token_index")
_MEDIA = ("pixel_values", "image_patches", "flattened_patches", "input_features", "input_values")


def has_media(batch):
    return any(name in batch for name in _MEDIA)


def loss_of(output):
    """Some heads compute no loss, so their first output gets one here."""
    return output[0].logsumexp(-1).mean() if output.get("loss") is None else output.loss


def batch_for(model, classifies):
    """The first batch that the model accepts. If there is none, it raises what each attempt raised."""
    torch.manual_seed(0)
    errors = []
    for media, tokens in _media(model):
        try:
            batch = _with_classes(media) if classifies else _with_text(model, media, tokens)
            _try(model, batch)
        except Exception as error:
            errors.append(error)
        else:
            return batch
    raise ValueError("it accepts no batch", *errors)


@torch.no_grad()
def _try(model, batch):
    """Raises if the model cannot take the batch, or if it passes over the image or the sound beside the text."""
    loss = loss_of(model(**batch))
    if has_media(batch) and "input_ids" in batch:
        spoiled = {name: batch[name] * torch.nan for name in _MEDIA if name in batch}
        if loss_of(model(**batch | spoiled)) == loss:
            raise ValueError("it reads only the text")


def _arguments(model):
    return inspect.signature(model.forward).parameters


def _setting(config, *names):
    """The first of these that the config or a part of it has."""
    parts = [config, *(getattr(config, key) for key in config.sub_configs)]
    return next((vars(part)[name] for name in names for part in parts if part and vars(part).get(name)), None)


def _media(model):
    """Yields the arguments that may hold an image or a sound, and the names of the token that stands for it."""
    for layouts, tokens in ((_images, _IMAGE_TOKENS), (_sounds, _AUDIO_TOKENS)):
        for layout in layouts(model.config):
            media = {name: value for name, value in layout.items() if name in _arguments(model)}
            if has_media(media):
                yield media, tokens
    if "input_ids" in _arguments(model):
        yield {}, ()


def _images(config):
    whole = torch.randn(ROWS, 3, IMAGE_SIZE, IMAGE_SIZE)
    sizes = torch.full((ROWS, 2), IMAGE_SIZE)
    yield {"pixel_values": whole, "high_res_pixel_values": whole}
    yield {"pixel_values": whole, "image_sizes": sizes}
    first = torch.ones(ROWS, 1, dtype=torch.long)
    yield {"pixel_values": whole[:, None], "image_attention_mask": torch.ones(ROWS, _LENGTH, 1, dtype=torch.long)}
    yield {"pixel_values": torch.stack([whole, whole], 1), "image_sizes": sizes}
    tiles = torch.stack([whole] * (_setting(config, "max_num_tiles") or 1), 1)[:, None]
    yield {"pixel_values": tiles, "aspect_ratio_ids": first, "aspect_ratio_mask": torch.ones(tiles.shape[:3]).long()}
    grid = torch.tensor([[1, _SIDE, _SIDE]] * ROWS)
    grids = {"image_grid_thw": grid, "grid_thw": grid, "target_sizes": grid[:, 1:], "spatial_shapes": grid[:, 1:]}
    grids["image_merge_sizes"] = first[:, 0]
    for frames in (1, 2):
        yield {"pixel_values": torch.randn(ROWS * _SIDE**2, 3 * frames * PATCH_SIZE**2), **grids}
    yield {"pixel_values": torch.randn(ROWS * _SIDE**2, 3, PATCH_SIZE, PATCH_SIZE), **grids}
    side = _SIDE * (_setting(config, "pooling_kernel_size") or 1)
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).repeat(ROWS, 1, 1)
    patches = torch.randn(ROWS, side**2, 3 * PATCH_SIZE**2)
    mask = torch.ones(ROWS, side**2, dtype=torch.long)
    yield {"pixel_values": patches, "pixel_attention_mask": mask, "image_position_ids": places, **grids}
    yield {"flattened_patches": torch.cat([places + 1, patches], -1)}


def _sounds(config):
    bins = _setting(config, "feature_projection_input_dim", "input_feat_per_channel", "input_dim", "num_mel_bins") or 32
    yield {"input_values": torch.randn(ROWS, 1600)}
    yield {"input_values": torch.randn(ROWS, 1, 1600)}
    for frames in (16, 64, 100):
        yield {"input_features": torch.randn(ROWS, frames, bins)}
        mask = torch.ones(ROWS, frames, dtype=torch.long)
        masks = {"input_features_mask": mask, "feature_attention_mask": mask}
        yield {"input_features": torch.randn(ROWS, bins, frames), **masks}
        yield {"input_features": torch.randn(ROWS, frames, bins), **masks}
    yield {"input_values": torch.randn(ROWS, 16, bins)}


def _count_of_placeholders(model, media, tokens):
    """How many tokens of each row stand for its image or sound, which is how many features the model makes of that."""
    name = "get_image_features" if tokens is _IMAGE_TOKENS else "get_audio_features"
    if queries := _setting(model.config, "num_query_tokens"):
        return queries
    encode = getattr(model, name, None) or getattr(model.base_model, name)
    with torch.no_grad():
        features = encode(**media, return_dict=True).pooler_output
    parts = features if isinstance(features, list | tuple) else [features]
    return sum(part.numel() // part.shape[-1] for part in parts) // ROWS


def _with_classes(media):
    inputs = media or {"input_ids": torch.randint(3, FIRST_PLACEHOLDER, (ROWS, _LENGTH))}
    return {**inputs, "labels": torch.arange(ROWS)}


def _with_text(model, media, tokens):
    config = model.config
    arguments = _arguments(model)
    ids = torch.randint(3, FIRST_PLACEHOLDER, (ROWS, _LENGTH))
    token = _setting(config, *tokens)
    targets = {"labels": ids}
    if config.is_encoder_decoder and "decoder_input_ids" in arguments:
        targets["decoder_input_ids"] = ids
    if "input_ids" not in arguments or (media and config.is_encoder_decoder and not token):
        return {**media, **targets}
    # Encoders take a word's box on the page in whole numbers, and encoder-decoders in fractions.
    boxes = torch.zeros(ROWS, _LENGTH, 4, dtype=torch.float if config.is_encoder_decoder else torch.long)
    optional = {"qformer_input_ids": ids, "bbox": boxes}
    # A model with a mask for its images attends to them, and does not put them among the tokens.
    if token and not {"cross_attention_mask", "image_attention_mask"} & set(arguments):
        placeholders = torch.full((ROWS, _count_of_placeholders(model, media, tokens)), token)
        ids = torch.cat([ids[:, :1], placeholders, ids[:, 1:]], 1)
    if not config.is_encoder_decoder:
        targets["labels"] = ids
    optional["mm_token_type_ids"] = (ids == (token or -1)).long()
    if media and (count := _setting(config, "latent_query_num")):
        optional["image_embeds_position_mask"] = (torch.arange(ids.shape[1]) < count).repeat(ROWS, 1)
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    accepted = {name: value for name, value in optional.items() if name in arguments}
    return {**media, **targets, **accepted, "input_ids": ids, "attention_mask": mask}
