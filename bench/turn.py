"""Times what only a whole process shows of a turn, with the standard library alone, and prints one JSON object.

    python bench/turn.py start PATH_TO_SOLITON MODEL [flags for soliton, such as --device cuda]

start        A server's first start, with an empty kernel cache, and its second.
load         A server under arrivals: each of --users sends three prompts of about 1,000 tokens in turn, for replies of
             about 128.
speculation  `run` with --speculate auto over the same with none, from the process's start to its exit, with a warm
             kernel cache and a cold one. Its reply has few different tokens, so lookup finds matches that often fail.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

from programs import output_of, positive
from serve import QWEN3, Json, request, serve

CACHE = "SOLITON_CACHE_DIR"
PROMPT = "Write a short story about a lighthouse keeper who finds a message in a bottle."
REPLY = "--raw --ignore-eos --temperature 1 --top-k 4 --seed 1 --json"


@contextmanager
def empty_cache() -> Iterator[None]:
    """For the processes that start meanwhile. The driver has a cache too, which NVRTC uses."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {CACHE: folder, "CUDA_CACHE_DISABLE": "1"}
        try:
            yield
        finally:
            os.environ.clear()
            os.environ |= before


def start(args: argparse.Namespace) -> Json:
    def until_first_reply() -> tuple[float, int]:
        began = time.perf_counter()
        with serve(args) as client:
            client.token_times(request(0, 8, 2, QWEN3))
            return time.perf_counter() - began, client.compiles()["kernel_compiles"]

    with empty_cache():
        (first, compiles), (second, later) = until_first_reply(), until_first_reply()
    return {"first_start_s": first, "second_start_s": second, "kernel_compiles": [compiles, later]}


def load(args: argparse.Namespace) -> Json:
    dice = random.Random(args.users)
    sizes = [(dice.randint(512, 1536), dice.randint(64, 192)) for _ in range(3 * args.users)]
    bodies = [request(seed, prompt, new, QWEN3) for seed, (prompt, new) in enumerate(sizes, 1)]
    with serve(args) as client:

        def stream(body: Json) -> list[float]:
            return [time.perf_counter(), *client.token_times(body)]

        stream(request(0, 64, 8, QWEN3))
        began = time.perf_counter()
        with ThreadPoolExecutor(args.users) as pool:
            streams = list(pool.map(stream, bodies))
        seconds = time.perf_counter() - began
    gaps = [1e3 * (later - earlier) for times in streams for earlier, later in pairwise(times[1:])]
    return {
        "load_tok_s": sum(new for _, new in sizes) / seconds,
        "first_token_ms": 1e3 * median(times[1] - times[0] for times in streams),
        "median_gap_ms": median(gaps),
        "p99_gap_ms": quantiles(gaps, n=100)[98],
    }


def speculation(args: argparse.Namespace) -> Json:
    replies = {}

    def seconds(how: str) -> float:
        began = time.perf_counter()
        flags = [*REPLY.split(), "--max-tokens", args.new, "--speculate", how, *args.flags]
        replies[how] = output_of(args.soliton, "run", args.model, PROMPT, *flags)
        return time.perf_counter() - began

    with empty_cache():
        cold_none = seconds("none")
    with empty_cache():
        cold_auto = seconds("auto")
        # On a host with few cores, the first process may have left some kernels to the next.
        seconds("lookup")
        rounds = [(seconds("none"), seconds("auto")) for _ in range(args.rounds)]
    if any(reply[key] != replies["none"][key] for reply in replies.values() for key in ["tokens", "logprobs"]):
        sys.exit("speculation changed the reply")
    none, auto = map(median, zip(*rounds, strict=True))
    stats = replies["auto"]["stats"]
    return {
        "warm_ratio": auto / none,
        "cold_ratio": cold_auto / cold_none,
        "seconds": {"warm": rounds, "cold": [cold_none, cold_auto]},
        "guessed_tokens": stats["guessed_tokens"],
        "accepted_tokens": stats["accepted_tokens"],
    }


def main() -> None:
    jobs = {"start": start, "load": load, "speculation": speculation}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("soliton", type=lambda path: Path(path).resolve())
    parser.add_argument("model")
    parser.add_argument("--users", type=positive, default=64, help="for load (default: 64)")
    parser.add_argument("--new", type=positive, default=200, help="tokens of a reply, for speculation (default: 200)")
    parser.add_argument("--rounds", type=positive, default=7, help="with a warm cache, for speculation (default: 7)")
    args, flags = parser.parse_known_args()
    args.flags = flags
    print(json.dumps(jobs[args.job](args), indent=2))


if __name__ == "__main__":
    main()
