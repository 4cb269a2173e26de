"""Trains tiny models with an MTP layer on the licence, and writes what PyTorch guesses, under tests/fixtures/mtp.

python tests/make_mtp_fixtures.py LLAMA_CPP_SOURCE    # needs torch and transformers 5
"""

import argparse
import importlib
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
from make_fixtures import FIXTURES, QWEN_EXPERTS, TWO_LAYERS, Json, hybrid, write_json
from mtp_peer import DEVICE, GUESSES, count_guesses, guess, hidden_states, load, train
from transformers import AutoTokenizer

FOLDER = FIXTURES / "mtp"
MIXTURE = {"model_type": "qwen3_5_moe_text", **QWEN_EXPERTS, "shared_expert_intermediate_size": 32}
MODELS = {
    "dense": hybrid(2, 2, 16, 16, **TWO_LAYERS, tie_word_embeddings=True),
    "moe": hybrid(1, 2, 16, 16, **TWO_LAYERS, **MIXTURE),
}
# One file holds its own layer, and the other has it beside it.
CONVERSIONS = [("dense", "dense.gguf", []), ("moe", "moe.gguf", ["--no-mtp"]), ("moe", "mtp-moe.gguf", ["--mtp"])]
PROMPT = "You may reproduce and distribute copies of the Work or Derivative Works thereof in any"
NEW_TOKENS = 60


def expectations(folder: Path) -> Json:
    model, mtp = load(folder)
    prompt = AutoTokenizer.from_pretrained(folder).encode(PROMPT)
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        hidden = hidden_states(model, torch.tensor([tokens], device=DEVICE))
        tokens.append(int(model.lm_head(hidden)[0, -1].argmax()))
    made, accepted = count_guesses(model, mtp, prompt, tokens[len(prompt) :])
    logits = guess(model, mtp, prompt, hidden, GUESSES).tolist()
    return {
        "prompt": PROMPT,
        "prompt_tokens": prompt,
        "guess_logits": [[round(logit, 4) for logit in row] for row in logits],
        "tokens": tokens[len(prompt) :],
        "guessed_tokens": made,
        "accepted_tokens": accepted,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder with convert_hf_to_gguf.py")
    sys.path.insert(0, str(parser.parse_args().source))
    torch.set_num_threads(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    text = (FIXTURES.parents[1] / "LICENSE").read_text(encoding="utf-8")
    for name, settings in MODELS.items():
        train(settings, " ".join(text.split()), FOLDER / name, steps=300, batch=4, length=128)
        with torch.no_grad():
            write_json(FOLDER / name / "expected.json", expectations(FOLDER / name))
    for model, name, options in CONVERSIONS:
        with (
            mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="gpt-2"),
            mock.patch("sys.argv", ["", str(FOLDER / model), f"--outfile={FOLDER / name}", "--outtype=bf16", *options]),
            # The converter keeps this option in a class.
            mock.patch("conversion.qwen.Qwen3_5MoeTextModel.no_mtp", False, create=True),
        ):
            importlib.import_module("convert_hf_to_gguf").main()


if __name__ == "__main__":
    main()
