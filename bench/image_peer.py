"""Checks `soliton run --image` against transformers, or times a vision tower beside it, on the CPU or on a GPU.

`check` draws pictures, and fails unless the prompt's ids and the greedy answer are those of transformers in f32.
`time` takes each tower from a picture's pixels on the host to its rows on the host, with transformers in bf16, after
two pictures that warm it up. With no --model it makes Qwen3.5's largest tower, with random weights.

    python3 bench/image_peer.py check --soliton target/release/soliton
    python3 bench/image_peer.py time --soliton target/release/soliton --device cuda
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from programs import positive

TRAINED = "HuggingFaceTB/SmolVLM-256M-Instruct"
FIXTURE = Path(__file__).parent.parent / "tests/fixtures/images/qwen3_5"


def drawings(folder: Path) -> list[tuple[Path, str]]:
    """Files, each with a question. They are thin, since a tile takes a CPU about a second."""
    from PIL import Image, ImageDraw, ImageFont

    sign = Image.new("RGB", (900, 200), "yellow")
    ImageDraw.Draw(sign).text((60, 30), "SOLITON 1834", fill="black", font=ImageFont.load_default(110))
    sign.save(folder / "sign.png")
    shapes = Image.new("RGB", (170, 700), "white")
    ImageDraw.Draw(shapes).ellipse((15, 100, 155, 240), fill="red")
    ImageDraw.Draw(shapes).rectangle((25, 450, 145, 570), fill="blue")
    shapes.save(folder / "shapes.webp", lossless=True)
    return [(folder / "sign.png", "What does the sign say?"), (folder / "shapes.webp", "Describe the shapes.")]


def run_soliton(args: argparse.Namespace, model: str, files: list[Path], question: str, tokens: int) -> Any:
    flags = ["--json", "--temperature=0", f"--max-tokens={tokens}", f"--device={args.device}"]
    command = [args.soliton, "run", model, question, *flags, *(f"--image={file}" for file in files)]
    return json.loads(subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True).stdout)


def check(args: argparse.Namespace, folder: Path) -> bool:
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name = args.model or TRAINED
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(args.device)
    passed = True
    for file, question in drawings(folder):
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=[text], images=[[Image.open(file)]], return_tensors="pt").to(args.device)
        prompt = inputs["input_ids"][0].tolist()
        made = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)[0, len(prompt) :].tolist()
        ours = run_soliton(args, args.gguf or name, [file], question, args.tokens)
        # Soliton has Gemma's padding token under a picture's rows.
        ids = zip(ours["prompt_tokens"], prompt, strict=False)
        same_prompt = len(ours["prompt_tokens"]) == len(prompt)
        same_prompt &= all(a == b or b == processor.image_token_id for a, b in ids)
        print(f"{file.name}: {len(prompt)} prompt ids, {'the same' if same_prompt else 'DIFFERENT'}")
        print(f"  transformers: {processor.decode(made, skip_special_tokens=True)!r}\n  Soliton:      {ours['text']!r}")
        passed &= same_prompt and ours["tokens"] == made
    return passed


def random_qwen(folder: Path) -> str:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    config, processor = AutoConfig.from_pretrained(FIXTURE), AutoProcessor.from_pretrained(FIXTURE)
    config.text_config.hidden_size, config.text_config.max_position_embeddings = 5120, 1 << 16
    config.vision_config = type(config.vision_config)(out_hidden_size=5120)
    size = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
    processor.image_processor = type(processor.image_processor)(size=size, patch_size=16)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    return str(folder / "model")


def time_towers(args: argparse.Namespace, folder: Path) -> None:
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name, files = args.model or random_qwen(folder), [folder / f"{index}.png" for index in range(3)]
    for file in files:
        Image.effect_noise((args.side, args.side), 60).convert("RGB").save(file)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16).to(args.device)
    pixels = AutoProcessor.from_pretrained(name).image_processor([Image.open(files[0])], return_tensors="pt")
    pixels.pop("num_soft_tokens_per_image", None)

    def theirs() -> float:
        start = time.perf_counter()
        with torch.inference_mode():
            rows = model.get_image_features(**{key: value.to(args.device) for key, value in pixels.items()})
            for part in rows.pooler_output:
                part.cpu()
        return time.perf_counter() - start

    peer = min([theirs() for _ in range(2 + args.rounds)][2:])
    ours = min(run_soliton(args, name, files, "?", 1)["stats"]["last_image_seconds"] for _ in range(args.rounds))
    print(f"{args.side} x {args.side} on {args.device}: transformers {1e3 * peer:.1f} ms, Soliton {1e3 * ours:.1f} ms")
    print(f"Soliton is {peer / ours:.2f} times as fast")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["check", "time"])
    parser.add_argument("--soliton", default="soliton")
    parser.add_argument("--model", help="a hub id or a folder")
    parser.add_argument("--gguf", help="for check: Soliton runs this conversion of the model, with its mmproj file")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=positive, default=20, help="of each answer")
    parser.add_argument("--side", type=positive, default=1024, help="of the timed picture, in pixels")
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.action == "check":
            return 0 if check(args, Path(folder)) else 1
        time_towers(args, Path(folder))
    return 0


if __name__ == "__main__":
    sys.exit(main())
