"""Qwen3.5's layer for multi-token prediction in PyTorch, which transformers skips, and a check of Soliton's against it.

    python tests/mtp_peer.py train TEXT FOLDER                # a small model with the layer, on a text's bytes
    python tests/mtp_peer.py compare TEXT FOLDER SOLITON      # needs torch and transformers 5

`compare` passes if Soliton accepts the guesses that PyTorch does, and replies as it does with none. It also times both.
"""

import argparse
import copy
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from make_fixtures import Json, byte_tokenizer, configure, hybrid
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GUESSES = 3
# The end of the text is not trained on.
HELD_OUT = 0.05


class Mtp(nn.Module):  # type: ignore[misc]
    """Its parameters have the names that checkpoints give them after `mtp.`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        block = type(model.model)(config)
        block.embed_tokens = None
        self.layers, self.norm = block.layers, block.norm
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = copy.deepcopy(self.norm), copy.deepcopy(self.norm)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        # In a list, these are not counted as its own.
        self.others = [block, model.model.embed_tokens]

    def forward(self, tokens: Tensor, before: Tensor) -> Tensor:
        """`before` has, for each token, what the head read at the position before it."""
        block, embed = self.others
        pair = torch.cat([self.pre_fc_norm_embedding(embed(tokens)), self.pre_fc_norm_hidden(before)], -1)
        return block.to(pair.device)(inputs_embeds=self.fc(pair), use_cache=False).last_hidden_state


def hidden_states(model: Any, tokens: Tensor) -> Tensor:
    return model.model(tokens, use_cache=False).last_hidden_state


def train(settings: Json, text: str, folder: Path, steps: int, batch: int, length: int) -> None:
    torch.manual_seed(0)
    tokenizer = byte_tokenizer(bos=False)
    data = torch.tensor(tokenizer.encode(text[: int(len(text) * (1 - HELD_OUT))]), device=DEVICE)
    settings = {**settings, "mtp_num_hidden_layers": 1, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = AutoModelForCausalLM.from_config(configure(settings), dtype=torch.float32).to(DEVICE)
    mtp = Mtp(model).to(DEVICE)
    parameters = [*model.parameters(), *mtp.parameters()]
    optimiser = torch.optim.AdamW(parameters)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.6 / model.config.hidden_size, total_steps=steps)
    for step in range(1, steps + 1):
        starts = torch.randint(len(data) - length - 1, (batch, 1), device=DEVICE)
        tokens = data[starts + torch.arange(length + 1, device=DEVICE)]
        hidden = hidden_states(model, tokens[:, :-1])
        pairs = [(hidden, tokens[:, 1:]), (mtp(tokens[:, 1:-1], hidden[:, :-1]), tokens[:, 2:])]
        own, guessed = (nn.functional.cross_entropy(model.lm_head(x).mT, wanted) for x, wanted in pairs)
        (own + guessed).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        if step % max(steps // 5, 1) == 0:
            print(f"step {step}: loss {own.item():.3f}, and the layer's {guessed.item():.3f}", flush=True)

    model.generation_config.do_sample = False
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {f"mtp.{name}": tensor.bfloat16().cpu() for name, tensor in mtp.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load(folder: Path) -> tuple[Any, Mtp]:
    """In f32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    mtp, tensors = Mtp(model), load_file(folder / "model.safetensors")
    mtp.load_state_dict({name[4:]: tensor for name, tensor in tensors.items() if name.startswith("mtp.")})
    return model, mtp.to(DEVICE)


def guess(model: Any, mtp: Mtp, tokens: list[int], hidden: Tensor, count: int) -> Tensor:
    """The logits of the next `count` tokens, each after the likeliest before it. `hidden` is the model's for `tokens`.

    As in llama.cpp, the first token goes with a hidden state of zeros.
    """
    before = nn.functional.pad(hidden[:, : len(tokens) - 1], (0, 0, 1, 0))
    rows = []
    for _ in range(count):
        last = mtp(torch.tensor([tokens], device=DEVICE), before)[:, -1:]
        rows.append(model.lm_head(last)[0, 0])
        tokens, before = [*tokens, int(rows[-1].argmax())], torch.cat([before, last], 1)
    return torch.stack(rows)


def count_guesses(model: Any, mtp: Mtp, prompt: list[int], reply: list[int]) -> tuple[int, int]:
    """How many guesses are made in a greedy reply, and how many are right. The first token comes from the prompt."""
    tokens = prompt + reply
    hidden = hidden_states(model, torch.tensor([tokens], device=DEVICE))
    known, made, accepted = len(prompt) + 1, 0, 0
    while (count := min(GUESSES, len(tokens) - known - 1)) > 0:
        guesses = guess(model, mtp, tokens[:known], hidden, count).argmax(-1).tolist()
        right = next((index for index, token in enumerate(guesses) if token != tokens[known + index]), count)
        known, made, accepted = known + right + 1, made + count, accepted + right
    return made, accepted


def run(command: list[str]) -> tuple[Json, float]:
    """The result, and the tokens a second from the reply's first text to its last."""
    result = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    seconds = []
    for _ in range(3):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            times = [time.perf_counter() for _ in iter(lambda: process.stdout and process.stdout.read(1), b"")]
        seconds.append(times[-1] - times[0])
    return result, (len(result["tokens"]) - 1) / median(seconds)


@torch.no_grad()  # type: ignore[untyped-decorator]
def compare(args: argparse.Namespace, text: str) -> None:
    model, mtp = load(args.folder)
    tokenizer, held_out = AutoTokenizer.from_pretrained(args.folder), text[int(len(text) * (1 - HELD_OUT)) :]
    ways = [["none"], ["mtp", "--draft-tokens", str(GUESSES)], ["mtp"]]
    ours, theirs = 0, 0
    print("guesses, right   in PyTorch   tokens/s with none, with 3 guesses, and with as many as pay")
    for start in range(0, len(held_out) - 100, len(held_out) // args.prompts)[: args.prompts]:
        prompt = held_out[start : start + 100].lstrip("- \n")
        command = [str(args.soliton), "run", str(args.folder), prompt, "--raw", "--device", args.device]
        command += ["--max-tokens", str(args.new), "--speculate"]
        results, speeds = zip(*(run(command + way) for way in ways), strict=True)
        if any(result[key] != results[0][key] for result in results for key in ("tokens", "logprobs")):
            sys.exit("guesses changed the reply")
        made, accepted = count_guesses(model, mtp, tokenizer.encode(prompt), results[0]["tokens"])
        stats = results[1]["stats"]
        counts = f"{stats['guessed_tokens']:>7}{stats['accepted_tokens']:>7}{made:>8}{accepted:>5}"
        print(counts, *(f"{speed:>10.0f} ({speed / speeds[0]:.2f})" for speed in speeds), flush=True)
        ours, theirs = ours + stats["accepted_tokens"], theirs + accepted
    # Rounding can turn a near tie.
    if abs(ours - theirs) > 0.02 * theirs:
        sys.exit(f"Soliton accepted {ours} guesses, and PyTorch {theirs}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    training, comparing = commands.add_parser("train"), commands.add_parser("compare")
    for command in (training, comparing):
        command.add_argument("text", type=Path)
        command.add_argument("folder", type=Path)
    for name, default in {"width": 128, "layers": 8, "steps": 400, "batch": 8, "length": 128}.items():
        training.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    comparing.add_argument("soliton", type=Path, help="the built program")
    comparing.add_argument("--device", default="auto", help="Soliton's (default: %(default)s)")
    comparing.add_argument("--prompts", type=int, default=3, help="(default: %(default)s)")
    comparing.add_argument("--new", type=int, default=200, help="tokens in each reply (default: %(default)s)")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8")
    if args.command == "compare":
        compare(args, text)
    else:
        heads = max(args.width // 128, 1)
        sizes = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "num_hidden_layers": args.layers}
        train(hybrid(heads, 2, 32, 32) | sizes, text, args.folder, args.steps, args.batch, args.length)


if __name__ == "__main__":
    main()
