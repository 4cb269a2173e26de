"""Measures the GPU tables of docs/performance.md, with tuned PyTorch beside Soliton in the same run.

    python bench/records.py target/release/soliton --out records
    python bench/records.py target/release/soliton --out records --sections decode prefill --no-peers
    python bench/records.py target/release/soliton --out records --sections training --only Stories --resume

It writes OUT/records.json and OUT/records.md after every job, and bench/chart.py draws the first. Every model has
random weights. A job that fails or runs out of time is recorded as such, and the exit status is then 1.
"""

import argparse
import json
import os
import random
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

BENCH = Path(__file__).parent
TRAINING_STEPS = 10
WORKERS = [8, 16, 24, 32, 64, 96, 128, 132]

SHAPES = {
    "Qwen3-0.6B": "qwen3-0.6b",
    "Llama-3.2-1B": "llama-3.2-1b",
    "Qwen3-8B": "qwen3-8b",
    "Qwen3.5-0.8B": "qwen3.5-0.8b",
    "Qwen3.5-9B": "qwen3.5-9b",
    "Qwen3.5-27B": "qwen3.5-27b",
    "SmolLM2-135M": "smollm2-135m",
    "Gemma 4 31B": "gemma-4-31b",
    "Qwen3-30B-A3B": "qwen3-30b-a3b",
    "Qwen3.5-35B-A3B": "qwen3.5-35b-a3b",
    "gpt-oss-20b": "gpt-oss-20b",
    "Gemma 4 26B-A4B": "gemma-4-26b-a4b",
    "Stories110M": "stories110m",
}

ZOO = {"megakernel-zoo": 5.13, "megakernel-zoo, 12 bits": 3.83}

Json = dict[str, Any]


@dataclass(frozen=True)
class Section:
    title: str
    # The field of Soliton's JSON that the table shows. A field in `_ms` is better lower, and the others higher.
    # If there is none, each row names its own.
    metric: str
    # The heading of the plain decode that each row is held against, if there is one.
    plain: str = ""


SECTIONS = {
    "turn": Section("A turn", ""),
    "decode": Section("Decode at batch 1, ms a step", "decode_ms"),
    "portable": Section("The sm_80 path, ms a step", "decode_ms", "Native"),
    "batch": Section("Batches, ms a step", "decode_ms"),
    "more": Section("Other models and settings, ms a step", "decode_ms"),
    "experts": Section("Mixtures of experts, ms a step", "decode_ms"),
    "prefill": Section("Prefill of 2,048, tokens/s", "prefill_tok_s"),
    "training": Section("Training, tokens/s", "tok_s"),
    "verify": Section("A step that verifies draft tokens, ms", "verify_ms", "Plain step"),
    "ablation": Section("One launch for each phase in a CUDA graph, ms a step", "decode_ms", "Megakernel"),
    "workers": Section("The worker sweep, ms a step", "decode_ms"),
}


@dataclass(frozen=True)
class Row:
    section: str
    model: str
    detail: str
    flags: str = ""
    torch: str = ""  # a job of torch_peer.py
    plain: str | None = None  # the flags of the run that this one is held against
    # Figures that this script does not measure, by whose they are.
    published: dict[str, float] = field(default_factory=dict)
    earlier: dict[str, float] = field(default_factory=dict)
    metric: str = ""
    script: str = ""  # a job of turn.py, on a checkpoint, in place of `soliton bench`

    @property
    def label(self) -> str:
        return f"{self.model} {self.detail}"


def turn_rows() -> Iterator[Row]:
    """Rows with the same flags share one run."""

    def row(model: str, detail: str, metric: str, flags: str, llama_cpp: float | None = None) -> Row:
        return Row("turn", model, detail, flags, earlier={"llama.cpp": llama_cpp} if llama_cpp else {}, metric=metric)

    def scripted(model: str, detail: str, metric: str, script: str) -> Row:
        return Row("turn", model, detail, metric=metric, script=script)

    first, fall = "first token after 32, ms", "the most that a longer prompt is quicker, %"
    large, q4_k_m = "Qwen3.5-27B", "--quant q4_k_m --turn 2048"
    yield row(large, f"Q4_K_M, {first}", "after_32_ms", q4_k_m, 30)
    yield row(large, "Q4_K_M, prefill of 2,048, tokens/s", "longest_tok_s", q4_k_m, 2_940)
    yield row(large, "Q4_K_M, decode, ms", "decode_ms", q4_k_m, 12.3)
    yield row(large, f"Q4_K_M, {fall}", "fall_percent", q4_k_m)
    yield row("Qwen3-8B", f"Q4_K_M, {first}", "after_32_ms", q4_k_m)
    yield row("Qwen3-8B", f"Q4_K_M, {fall}", "fall_percent", q4_k_m)

    bf16 = "--turn 2048 --behind 6000"
    yield row("Qwen3-8B", f"bf16, {first}", "after_32_ms", bf16)
    yield row("Qwen3-8B", f"bf16, {fall}", "fall_percent", bf16)
    yield Row("turn", "Qwen3-8B", "bf16, decode, ms", bf16, published=ZOO, metric="decode_ms")
    yield row("Qwen3-8B", "bf16, scoring's speed over prefill's", "score_ratio", bf16)
    yield row("Qwen3-8B", "bf16, the same with 20 top logprobs", "score_top_ratio", bf16)
    yield row("Qwen3-8B", "bf16, a 2-token request's wait over a 6,000-token prompt's time", "behind_ratio", bf16)
    yield row("Qwen3-8B", "bf16, batch 64, ms", "decode_ms", "--batch 64")
    yield scripted("Qwen3-8B", "bf16, 64 users, tokens/s", "load_tok_s", "load")
    yield scripted("Qwen3-8B", "bf16, 64 users, 99th percentile gap, ms", "p99_gap_ms", "load")

    small, auto = "SmolLM2-135M", "bf16, a new process's time with speculation over none"
    yield scripted(small, "bf16, a server's first start, s", "first_start_s", "start")
    yield scripted(small, f"{auto}, warm kernel cache", "warm_ratio", "speculation")
    yield scripted(small, f"{auto}, cold kernel cache", "cold_ratio", "speculation")


def turn_figures(turn: Json) -> Json:
    """What the table shows of `soliton bench --turn`."""
    times = {first["prompt"]: first["ms"] for first in turn["first_tokens"]}
    prefill = 1e3 * max(times) / times[max(times)]
    falls = [1 - ms / slowest for ms, slowest in zip(times.values(), accumulate(times.values(), max), strict=True)]
    behind = turn["behind"]
    return {
        "after_32_ms": times.get(32),
        "longest_tok_s": prefill,
        "fall_percent": 100 * max(falls),
        "score_ratio": turn["score_tok_s"] / prefill,
        "score_top_ratio": turn["score_top_tok_s"] / prefill,
        "behind_ratio": behind and max(behind["reply_ms"]) / behind["long_ms"],
    }


def rows() -> Iterator[Row]:
    yield from turn_rows()

    def llama_cpp(figure: float) -> dict[str, float]:
        return {"llama.cpp": figure}

    def decode(model: str, earlier: float, published: dict[str, float]) -> Row:
        return Row("decode", model, "bf16", torch="decode:1", published=published, earlier=llama_cpp(earlier))

    headline = [
        decode("Qwen3-0.6B", 1.56, {"megakernel-gen": 1.04}),
        decode("Llama-3.2-1B", 1.44, {"Hazy Research": 0.97}),
        decode("Qwen3-8B", 6.25, ZOO),
        Row("decode", "Qwen3-8B", "Q4_K_M", "--quant q4_k_m", earlier=llama_cpp(4.00)),
        Row("decode", "Qwen3-8B", "bf16, 16,384 positions", "--prompt 16384"),
    ]
    yield from headline
    for row in headline:
        yield Row("portable", row.model, row.detail, f"{row.flags} --portable", plain=row.flags)

    zoo = {"megakernel-zoo, over HTTP": 5.64}
    yield Row("batch", "Qwen3-8B", "bf16, batch 8", "--batch 8", "decode:8", published=zoo, earlier=llama_cpp(9.13))
    yield Row("batch", "Qwen3-8B", "bf16, batch 32", "--batch 32", "decode:32", earlier=llama_cpp(10.4))
    yield Row("batch", "Qwen3-0.6B", "bf16, batch 32", "--batch 32", "decode:32", earlier=llama_cpp(4.25))

    yield Row("more", "Qwen3-8B", "Q8_0", "--quant q8_0", earlier=llama_cpp(4.60))
    yield Row("more", "Qwen3.5-0.8B", "bf16", earlier=llama_cpp(1.99))
    yield Row("more", "Qwen3.5-9B", "bf16", earlier=llama_cpp(6.85))
    yield Row("more", "Qwen3-0.6B", "bf16, batch 8", "--batch 8")
    yield Row("more", "Qwen3-0.6B", "bf16, sampled", "--temperature 0.6 --top-k 20 --top-p 0.95")

    q4_k_m = "--quant q4_k_m"
    yield Row("more", "Gemma 4 31B", "Q4_K_M", q4_k_m)
    yield Row("more", "Qwen3-8B", "Q4_K_M, 32,000 positions in q8", f"{q4_k_m} --prompt 32000 --kv-cache q8")

    yield Row("experts", "Qwen3.5-35B-A3B", "Q4_K_M", q4_k_m, earlier=llama_cpp(3.87))
    yield Row("experts", "Qwen3.5-35B-A3B", "Q4_K_M, batch 8", f"{q4_k_m} --batch 8", earlier=llama_cpp(8.3))
    yield Row("experts", "Qwen3-30B-A3B", "Q4_K_M", q4_k_m, earlier=llama_cpp(3.44))
    yield Row("experts", "Qwen3-30B-A3B", "bf16")
    zoo = {"megakernel-zoo": 1.87}
    yield Row("experts", "gpt-oss-20b", "MXFP4 and Q8_0", "--quant q8_0", published=zoo, earlier=llama_cpp(3.14))
    yield Row("experts", "Gemma 4 26B-A4B", "Q4_K_M", q4_k_m, earlier=llama_cpp(4.25))

    prompt = "--prompt 2048 --new 8"
    yield Row("prefill", "Qwen3-0.6B", "bf16", prompt, "prefill:2048", earlier=llama_cpp(61_600))
    yield Row("prefill", "Qwen3-8B", "bf16", prompt, "prefill:2048", earlier=llama_cpp(21_600))
    yield Row("prefill", "Qwen3-8B", "Q4_K_M", f"{prompt} --quant q4_k_m", earlier=llama_cpp(9_900))
    yield Row("prefill", "Qwen3.5-9B", "bf16", prompt, earlier=llama_cpp(16_800))
    yield Row("prefill", "Qwen3.5-35B-A3B", "Q4_K_M", f"{prompt} {q4_k_m}", earlier=llama_cpp(11_600))

    for model, batch in [("Stories110M", 64), ("Qwen3-0.6B", 16)]:
        yield Row("training", model, f"{batch} x 1,024", f"--batch {batch} --seq 1024", f"train:{batch}x1024")
    for model in ["Qwen3-0.6B", "Qwen3-8B"]:
        yield Row("verify", model, "bf16, 8 rows", "--verify 8", plain="--verify 8")
    for row in headline[:3]:
        yield Row("ablation", row.model, row.detail, "--launches phases", plain="")
    for workers in WORKERS:
        yield Row("workers", "Qwen3-0.6B", f"bf16, {workers} workers", f"--workers {workers}")


class Jobs:
    """Runs each command once. A result is the command's JSON, or has an `error`."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.results: dict[tuple[str, ...], Json] = {}

    def run(self, command: list[str]) -> Json:
        if tuple(command) not in self.results:
            start = time.monotonic()
            result = self.results[tuple(command)] = execute(command, self.args.timeout)
            print(f"[{time.monotonic() - start:.1f} s]", *command, result.get("error", ""), file=sys.stderr, flush=True)
        return self.results[tuple(command)]

    def shape(self, row: Row) -> Path:
        return Path(self.args.shapes) / f"{SHAPES[row.model]}.json"

    def scripted(self, row: Row) -> Json:
        """Writes the checkpoint first, unless it is there."""
        folder = Path(self.args.checkpoints or self.scratch) / SHAPES[row.model]
        if not (folder / "tokenizer.json").exists():
            command = [self.args.python, str(BENCH / "make_checkpoint.py"), str(self.shape(row)), str(folder)]
            # It prints no JSON.
            error = self.run(command).get("error")
            if not (folder / "tokenizer.json").exists():
                return {"error": f"no checkpoint was made: {error}"}
        job = [row.script, self.args.soliton, str(folder), "--device", self.args.device]
        return self.run([sys.executable, str(BENCH / "turn.py"), *job])

    def soliton(self, row: Row, flags: str) -> Json:
        if row.script:
            return self.scripted(row)
        common = [str(self.shape(row)), "--device", self.args.device, "--json", *flags.split()]
        if row.section != "training":
            result = self.run([self.args.soliton, "bench", *common])
            return result | turn_figures(result["turn"]) if result.get("turn") else result
        # Speed does not depend on the ids, and every vocabulary has these.
        data, count = self.scratch / "tokens.u32", 1 << 20
        data.write_bytes(struct.pack(f"<{count}I", *random.Random(0).choices(range(256), k=count)))
        run = ["--data", str(data), "--out", str(self.scratch / row.model), "--steps", str(TRAINING_STEPS), "--no-save"]
        return self.run([self.args.soliton, "train", *common, *run])

    def torch(self, row: Row) -> Json:
        return self.run([self.args.python, str(BENCH / "torch_peer.py"), str(self.shape(row)), row.torch])


def execute(command: list[str], timeout: float) -> Json:
    try:
        # In a group of its own, so that a timeout also ends its children, which would keep the GPU.
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0)
    except OSError as error:
        return {"error": f"{command[0]}: {error.strerror}"}
    with child:
        try:
            output, log = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return {"error": f"no result in {timeout:g} s"}
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        return {"error": (log.strip() or f"exit status {child.returncode}").splitlines()[-1]}
    try:
        return dict(json.loads(output))
    except (TypeError, ValueError):
        return {"error": "its output is not one JSON object"}


def measure(row: Row, jobs: Jobs, record: Json) -> Iterator[None]:
    """Fills in the record, and yields after each job."""

    def take(name: str, result: Json, key: str) -> None:
        record[name] = result.get(key)
        if record[name] is None:
            record["errors"][name] = result.get("error", f"its output has no {key}")

    metric = record["metric"] = row.metric or SECTIONS[row.section].metric
    ours = record["output"] = jobs.soliton(row, row.flags)
    take("soliton", ours, metric)
    if metric == "decode_ms":
        record["floor"] = ours.get("floor_ms")
    yield
    if row.plain is not None:
        take("plain", jobs.soliton(row, row.plain), "decode_ms")
        yield
    if row.torch and jobs.args.peers:
        theirs = record["torch_output"] = jobs.torch(row)
        take("torch", theirs, "ms" if metric.endswith("_ms") else "tok_s")
        yield


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3f}" if value < 2 else f"{value:.2f}"


def verdict(record: Json, metric: str) -> str:
    """Soliton against the best of the peers."""
    peers = {f"{name} (published)": figure for name, figure in record["published"].items()}
    peers |= {f"{name} (earlier)": figure for name, figure in record["earlier"].items()}
    if record.get("torch"):
        peers["PyTorch"] = record["torch"]
    if not peers or not record["soliton"]:
        return ""
    sign = 1 if metric.endswith("_ms") else -1
    gain, name = min(((figure / record["soliton"]) ** sign, name) for name, figure in peers.items())
    return f"{gain:.2f} times as fast as {name}" if gain >= 1 else f"**{1 / gain - 1:.1%} slower** than {name}"


def cells(record: Json, section: Section) -> dict[str, str]:
    def measured(name: str) -> str:
        return "failed" if name in record["errors"] else number(record.get(name))

    def credited(figures: dict[str, float]) -> str:
        return "; ".join(f"{ms:,.{2 if ms < 10 else 1 if ms < 100 else 0}f} ({name})" for name, ms in figures.items())

    def memory(gigabytes: float | None) -> str:
        return f"{gigabytes:.1f} GB" if gigabytes else ""

    ours, plain = record["soliton"], record.get("plain")
    return {
        "Model": record["label"],
        "Soliton": measured("soliton"),
        section.plain: measured("plain"),
        "Ratio": f"{ours / plain:.2f}" if ours and plain else "",
        "Floor": number(record.get("floor")),
        "PyTorch": measured("torch"),
        "Published": credited(record["published"]),
        "Earlier": credited(record["earlier"]),
        "Against the best peer": verdict(record, section.metric or record["metric"]),
        "Peak memory": memory((record["output"].get("peak_memory") or 0) / 1e9),
        "PyTorch's": memory(record.get("torch_output", {}).get("peak_gb") if section.metric == "tok_s" else None),
    }


def first_tokens(records: list[Json]) -> Iterator[str]:
    turns = {record["label"].partition(",")[0]: turn for record in records if (turn := record["output"].get("turn"))}
    if turns:
        yield f"\n## The first token, ms\n\n| Prompt | {' | '.join(turns)} |\n{'|---' * (1 + len(turns))}|"
        for line in zip(*(turn["first_tokens"] for turn in turns.values()), strict=True):
            yield f"| {line[0]['prompt']:,} | {' | '.join(number(first['ms']) for first in line)} |"


def markdown(records: list[Json]) -> Iterator[str]:
    devices = {record["output"]["stats"]["device"] for record in records if "stats" in record["output"]}
    yield f"# Records\n\nOn {'; '.join(sorted(devices)) or 'no device'}, with **random weights**.\n"
    yield "- *PyTorch* is `bench/torch_peer.py`, measured beside Soliton."
    yield "- *Published* figures are their authors' own on an H100, at other context lengths."
    yield "- *Earlier* figures are ours from another run on an H100, of llama-cpp-python 0.3.36 or 0.3.38."
    for name, section in SECTIONS.items():
        table = [cells(record, section) for record in records if record["section"] == name]
        if table:
            columns = [column for column in table[0] if any(line[column] for line in table)]
            yield f"\n## {section.title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
            yield from (f"| {' | '.join(line[column] for column in columns)} |" for line in table)
    yield from first_tokens(records)
    failures = [(record, *failure) for record in records for failure in record["errors"].items()]
    if failures:
        yield "\n## Failures\n"
        yield from (f"- {record['section']}, {record['label']}, {job}: {why}" for record, job, why in failures)


def replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".part")
    draft.write_text(text + "\n")
    draft.replace(path)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("soliton", help="a release build of the command")
    parser.add_argument("--out", type=Path, required=True, help="the folder for records.json and records.md")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="rows whose names hold one of these")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="skip PyTorch: 20 to 40 s a row")
    parser.add_argument("--resume", action="store_true", help="keep the rows of records.json that are not run again")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each job")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", default=BENCH / "shapes", help="the folder of configs")
    parser.add_argument("--checkpoints", help="where to keep those that servers need, each named as its config")
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has torch")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    chosen = [row for row in rows() if row.section in args.sections and any(text in row.label for text in args.only)]
    if not chosen:
        sys.exit("no row of those sections matches --only; names are like 'Qwen3-8B Q4_K_M'")
    path = args.out / "records.json"
    if path.exists() and not args.resume:
        sys.exit(f"{path} exists; add --resume to update it, or give another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    kept = json.loads(path.read_text())["rows"] if path.exists() else []
    known = {(record["section"], record["label"]): record for record in kept}
    order, failed = [(row.section, row.label) for row in rows()], False
    with tempfile.TemporaryDirectory() as scratch:
        jobs = Jobs(args, Path(scratch))
        for row in chosen:
            record: Json = {"section": row.section, "label": row.label, "flags": row.flags.strip(), "errors": {}}
            record |= {"published": row.published, "earlier": row.earlier}
            known[row.section, row.label] = record
            for _ in measure(row, jobs, record):
                records = [known[key] for key in order if key in known]
                replace(path, json.dumps({"rows": records}, indent=1))
                replace(args.out / "records.md", "\n".join(markdown(records)))
            failed |= bool(record["errors"])
    print((args.out / "records.md").read_text(), end="")
    sys.exit(failed)


if __name__ == "__main__":
    main()
