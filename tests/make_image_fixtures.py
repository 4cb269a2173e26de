"""Writes images, tiny vision models, and what Pillow and transformers make of them, under tests/fixtures/images.

python tests/make_image_fixtures.py LLAMA_CPP_SOURCE    # needs torch, torchvision, Pillow and transformers 5
"""

import base64
import hashlib
import importlib
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers as hf
from make_fixtures import (
    FIXTURES,
    LAYER_INPUTS,
    QWEN_EXPERTS,
    TWO_LAYERS,
    Json,
    byte_tokenizer,
    configure,
    gemma4,
    hybrid,
    randomise,
    shape,
    write_json,
)
from PIL import Image, ImageOps

FOLDER = FIXTURES / "images"
NEW_TOKENS = 12
VOCAB = 288
# One in this many of the features is kept.
STRIDE = 7
# As a height and a width. The first two are in the conversation.
SIZES = [(37, 53), (61, 20), (1, 1), (2, 90), (150, 3), (14, 14), (20, 28), (36, 36), (201, 160), (99, 230)]


def template(turn: str, image: str) -> str:
    """ChatML, for messages that may be lists."""
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + image + "' }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + turn + parts + "{% endif %}"
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + content + "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def pattern(height: int, width: int) -> Image.Image:
    """The tests draw the same."""
    y, x, channel = np.meshgrid(np.arange(height), np.arange(width), np.arange(3), indexing="ij")
    return Image.fromarray(((x * (7 + 5 * channel) + y * y + x * y * channel) % 256).astype(np.uint8))


def write_files() -> None:
    """Each with its pixels as a viewer shows them on a white page."""
    y, x = np.mgrid[:12, :20]
    rgb = Image.fromarray(np.stack([x * 12, y * 20, 250 - x * 5 - y * 8], -1).astype(np.uint8))
    rgba = rgb.copy()
    rgba.putalpha(Image.fromarray((x * 13).astype(np.uint8)))
    grey = rgb.convert("L")

    def turned(orientation: int) -> Json:
        exif = Image.Exif()
        exif[0x0112] = orientation
        return {"exif": exif}

    best = {"quality": 98, "subsampling": 0}
    files: dict[str, tuple[Image.Image, Json]] = {
        **{f"turned-{turn}.jpg": (rgb, {**best, **turned(turn)}) for turn in range(2, 9)},
        "turned.png": (rgb, turned(6)),
        "turned.webp": (rgb, {"lossless": True, **turned(8)}),
        "progressive.jpg": (rgb, {**best, "progressive": True}),
        "grey.jpg": (grey, best),
        "cmyk.jpg": (rgb.convert("CMYK"), best),
        "alpha.png": (rgba, {}),
        "alpha.webp": (rgba, {"lossless": True}),
        "grey-alpha.png": (rgba.convert("LA"), {}),
        "palette.png": (rgb.quantize(16), {"transparency": 3}),
        "one-bit.png": (grey.convert("1"), {}),
        "sixteen-bits.png": (Image.fromarray(np.array(grey).astype(np.uint16) * 257), {}),
        "lossy.webp": (rgb, {"quality": 95}),
        "animated.gif": (rgb.quantize(64), {"save_all": True, "append_images": [grey], "transparency": 5}),
        "animated.webp": (rgb, {"save_all": True, "append_images": [grey], "lossless": True}),
        "thin.png": (pattern(9, 1), {}),
    }
    expected = {}
    (FOLDER / "files").mkdir(parents=True)
    for name, (image, options) in files.items():
        image.save(FOLDER / "files" / name, **options)
        # Pillow would clip 16 bits to 8, and not scale them.
        opened = grey if name == "sixteen-bits.png" else ImageOps.exif_transpose(Image.open(FOLDER / "files" / name))
        shown = Image.alpha_composite(Image.new("RGBA", opened.size, "white"), opened.convert("RGBA")).convert("RGB")
        expected[name] = {"size": [shown.height, shown.width], "rgb": base64.b64encode(shown.tobytes()).decode()}
    write_json(FOLDER / "files.json", expected)
    for index, size in enumerate(SIZES[:2]):
        pattern(*size).save(FOLDER / f"{index}.png")


def tokenizer_with(names: Json, more: list[str]) -> Any:
    tokenizer = byte_tokenizer(False)
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.add_special_tokens({"additional_special_tokens": [*names.values(), *more]})
    tokenizer._set_model_specific_special_tokens(names)
    return tokenizer


def idefics3() -> tuple[Json, Any]:
    """A tile has two pixels beyond its last patch, and a patch's 27 numbers need padding."""
    places = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer = tokenizer_with({}, ["<image>", "<fake_token_around_image>", "<global-img>", *places])
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 42}, max_image_size={"longest_edge": 14})
    chat = template("{{ '' if m.content[0].type == 'image' else ' ' }}", "<image>")
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=chat)
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {
        "model_type": "idefics3",
        "text_config": shape("llama", 64, 32, 4, 2, VOCAB),
        "vision_config": {**vision, "patch_size": 3, "image_size": 14},
        "scale_factor": 2,
        "pad_token_id": 258,
    }
    return config, processor


def qwen3_5(experts: bool) -> tuple[Json, Any]:
    tokenizer = tokenizer_with({}, ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"])
    size = {"shortest_edge": 4 * 8 * 8, "longest_edge": 210 * 8 * 8}
    images = hf.Qwen2VLImageProcessor(size=size, patch_size=4)
    chat = (FIXTURES / "templates" / "qwen3_5_nothink.jinja").read_text()
    processor = hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=chat)
    mixture = {"model_type": "qwen3_5_moe_text", **QWEN_EXPERTS, "shared_expert_intermediate_size": 32}
    vision = {"hidden_size": 32, "intermediate_size": 40, "depth": 2, "num_heads": 2, "patch_size": 4}
    # Every pair turns, and quickly, so that a wrong position shows.
    rope = {"rope_type": "default", "rope_theta": 10.0, "partial_rotary_factor": 1.0, "mrope_section": [7, 5, 4]}
    text = {**TWO_LAYERS, "vocab_size": VOCAB, "rope_parameters": rope, **(mixture if experts else {})}
    config = {
        "model_type": "qwen3_5_moe" if experts else "qwen3_5",
        "text_config": hybrid(2, 1, 16, 16, **text),
        "vision_config": {**vision, "out_hidden_size": 32, "num_position_embeddings": 25},
        "vision_start_token_id": processor.vision_start_token_id,
        "vision_end_token_id": processor.vision_end_token_id,
        "video_token_id": processor.video_token_id,
    }
    return config, processor


def gemma(large: bool) -> tuple[Json, Any]:
    """As the 31B, which standardises and sees a whole picture at once, or as E2B, which clips."""
    names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    names |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    images = hf.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70, pooling_kernel_size=2 if large else 3)
    parts = (hf.Gemma4AudioFeatureExtractor(), images, tokenizer_with(names, []), hf.Gemma4VideoProcessor())
    processor = hf.Gemma4Processor(*parts, chat_template=template("", "<|image|>"))
    own = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0} if large else LAYER_INPUTS
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8, "patch_size": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 210}
    vocabulary = {"vocab_size": VOCAB, "vocab_size_per_layer_input": VOCAB, "pad_token_id": 258}
    switches = {"pooling_kernel_size": images.pooling_kernel_size, "use_clipped_linears": not large}
    config = {
        "model_type": "gemma4",
        "text_config": gemma4("gemma4_text", "sf", **{**own, **vocabulary}),
        "vision_config": {**vision, **heads, **switches, "standardize": large},
        "video_token_id": processor.video_token_id,
        "audio_token_id": processor.audio_token_id,
    }
    return config, processor


def write_model(folder: Path, config: Json, processor: Any) -> None:
    torch.manual_seed(0)
    config["text_config"]["eos_token_id"] = processor.tokenizer.eos_token_id
    settings = configure({**config, "image_token_id": processor.image_token_id})
    model = hf.AutoModelForImageTextToText.from_config(settings, dtype=torch.bfloat16)
    randomise(model)
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(("_min", "_max")):
            weight.uniform_(0.5, 1.5).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            weight.uniform_(0.5, 2.0)
        elif name.endswith("q_norm.weight") and config["model_type"].startswith("qwen"):
            weight.add_(1.0)  # sharper attention
        elif "position_embedding" in name or "pos_embed" in name:
            weight.normal_(std=0.5)
    model.generation_config.do_sample = False
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def tiles(processor: Any, image: Image.Image) -> list[Any]:
    """The bytes of each of the tower's samples, line by line."""
    images = processor.image_processor
    made = images([image], do_rescale=False, do_normalize=False, return_tensors="pt")
    pixels = made["pixel_values"].to(torch.uint8)
    if "image_grid_thw" in made:
        (_, down, across), size = made["image_grid_thw"][0].tolist(), images.patch_size
        squares = pixels.view(down // 2, across // 2, 2, 2, 3, 2, size, size)[:, :, :, :, :, 0]
        return [squares.permute(0, 2, 5, 1, 3, 6, 4).reshape(down * size, across * size, 3)]
    if "image_position_ids" in made:
        (across, down), size = (made["image_position_ids"][0].amax(0) + 1).tolist(), images.patch_size
        patches = pixels[0, : down * across].view(down, across, size, size, 3)
        return [patches.transpose(1, 2).reshape(down * size, across * size, 3)]
    return [tile.permute(1, 2, 0)[:12, :12] for tile in pixels[0]]


def expectations(folder: Path, processor: Any) -> Json:
    """Read back from the files, in f32. The continuation is greedy and ignores end tokens."""
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    image = {"type": "image"}
    messages = [
        {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]},
        {"role": "assistant", "content": "A wave."},
        {"role": "user", "content": [image, {"type": "text", "text": "And this?"}]},
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=[[pattern(*size) for size in SIZES[:2]]], return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()

    seen: list[Any] = []
    language_model = getattr(model.model, "language_model", None) or model.model.text_model
    language_model.register_forward_pre_hook(lambda _, __, given: seen.append(given["inputs_embeds"]), with_kwargs=True)
    tokens, logprobs, margins = [], [], []
    for _ in range(NEW_TOKENS):
        best, choices = model(**inputs).logits[0, -1].log_softmax(-1).topk(2)
        tokens.append(int(choices[0]))
        logprobs.append(round(float(best[0]), 6))
        margins.append(round(float(best[0] - best[1]), 4))
        for key, value in [("input_ids", tokens[-1]), ("attention_mask", 1), ("mm_token_type_ids", 0)]:
            if key in inputs:
                inputs[key] = torch.nn.functional.pad(inputs[key], (0, 1), value=value)
    features = seen[0][0, torch.tensor(prompt) == processor.image_token_id].flatten()[::STRIDE]

    def pixels(size: tuple[int, int]) -> Json:
        made = tiles(processor, pattern(*size))
        digest = hashlib.sha256(b"".join(tile.contiguous().numpy().tobytes() for tile in made)).hexdigest()
        return {"size": size, "tiles": len(made), "tile": made[0].shape[:2], "sha256": digest}

    return {
        "prompt_tokens": prompt,
        "tokens": tokens,
        "logprobs": logprobs,
        "margins": margins,
        "pixels": [pixels(size) for size in SIZES],
        "features": [round(number, 5) for number in features.tolist()],
    }


def write_mmproj(name: str, kind: str) -> None:
    arguments = ["", str(FOLDER / name), "--mmproj", f"--outfile={FOLDER}/mmproj-{name}-{kind}.gguf"]
    with mock.patch("sys.argv", [*arguments, f"--outtype={kind}"]):
        importlib.import_module("convert_hf_to_gguf").main()


def main() -> None:
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    write_files()
    models = {
        "idefics3": idefics3(),
        "qwen3_5": qwen3_5(False),
        "qwen3_5_moe": qwen3_5(True),
        "gemma4": gemma(False),
        "gemma4-large": gemma(True),
    }
    for name, (config, processor) in models.items():
        write_model(FOLDER / name, config, processor)
        write_json(FOLDER / name / "expected.json", expectations(FOLDER / name, processor))
    for name, kind in [("idefics3", "bf16"), ("qwen3_5", "bf16"), ("qwen3_5", "q8_0"), ("gemma4", "bf16")]:
        write_mmproj(name, kind)


if __name__ == "__main__":
    main()
