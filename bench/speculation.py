"""Times speculative decoding on a copy-and-edit task and on open-ended text, and checks that it changes nothing.

Runs with and without it take turns, so that a change in the machine's load falls on both. Each is timed as a
reader sees it, from the reply's first text to its last. It exits 1 if any token or log-probability differs.

    python3 bench/speculation.py --soliton target/release/soliton --device cpu
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from programs import output_of, positive

CODE = '''def summarise_orders(orders, tax_rate):
    """Return the totals of a list of orders."""
    subtotal = 0
    largest = None
    customers = set()
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        subtotal += amount
        customers.add(order["customer"])
        if largest is None or amount > largest:
            largest = amount
    tax = round(subtotal * tax_rate, 2)
    return {
        "subtotal": subtotal,
        "tax": tax,
        "total": subtotal + tax,
        "largest": largest,
        "customers": len(customers),
    }
'''

TASKS = {
    "copy and edit": f"```python\n{CODE}```\n\nRewrite this code with the function renamed to order_totals.",
    "open-ended": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}


def seconds_of_reply(soliton: Path, arguments: list[str]) -> float:
    """From the first bytes that the command prints to the last."""
    times = []
    command = [str(soliton.absolute()), *arguments]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        while run.stdout and run.stdout.read(1):
            times.append(time.perf_counter())
    if run.returncode != 0 or not times:
        sys.exit(f"{soliton} exited with status {run.returncode} in a timed run")
    return times[-1] - times[0]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--soliton", type=Path, required=True, help="the built program")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--draft", help="a draft model to use in place of --speculate auto")
    parser.add_argument("--device", default="auto", help="(default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="with seed 1 (default: greedy)")
    parser.add_argument("--new", type=positive, default=200, help="the most tokens in a reply (default: 200)")
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each takes (default: 5)")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    drafting = ["--draft", args.draft] if args.draft else ["--speculate", "auto"]
    common = f"--device {args.device} --temperature {args.temperature} --seed 1 --max-tokens {args.new}".split()
    print(
        f"{'':<15}{'tokens':>7}{'steps':>7}{'drafted':>9}{'right':>7}{'plain/s':>9}{'drafting/s':>12}{'speed-up':>10}"
    )
    for name, prompt in TASKS.items():
        commands = [["run", args.model, prompt, *common, *flags] for flags in (["--speculate", "none"], drafting)]
        plain, drafted = (output_of(args.soliton, *command, "--json") for command in commands)
        if (plain["tokens"], plain["logprobs"]) != (drafted["tokens"], drafted["logprobs"]):
            sys.exit(f"{name}: speculation changed the reply")
        rounds = [[seconds_of_reply(args.soliton, command) for command in commands] for _ in range(args.rounds)]
        # Prefill picks the first token.
        decoded, stats = len(plain["tokens"]) - 1, drafted["stats"]
        without, beside = (decoded / median(times) for times in zip(*rounds, strict=True))
        print(
            f"{name:<15}{decoded:>7}{decoded - stats['accepted_tokens']:>7}{stats['guessed_tokens']:>9}"
            f"{stats['accepted_tokens']:>7}{without:>9.1f}{beside:>12.1f}{beside / without:>10.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
