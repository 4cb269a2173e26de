"""Draws the README's charts from what bench/records.py wrote: a whole turn, decode at batch 1, or both.

python bench/chart.py records/records.json docs/decode.svg
"""

import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

WIDTH, LEFT, LONGEST, BAR, PITCH, GAP = 760, 320, 380, 13, 18, 12

# The lengths of a prompt and of its reply, with the metric that has the prompt's time.
TURNS = [(32, 200, "after_32_ms"), (2048, 200, "longest_tok_s")]

Json = dict[str, Any]

# The page's theme need not be the system's, so these colours read on both white and black.
STYLE = """text { font: 13px system-ui, sans-serif; fill: #747d88 }
.name { text-anchor: end }
.bold { font-weight: 600 }
rect { fill: #8b949e }
rect.apart { fill-opacity: .25; stroke: #8b949e }
rect.prompt { fill: #e08a1e }
rect.ours, text.ours { fill: #2f7de1; font-weight: 600 }"""


def bars(record: Json) -> Iterator[tuple[str, str, float]]:
    """Each bar's name, class and figure."""
    yield "Soliton", "ours", record["soliton"]
    if record.get("torch"):
        yield "PyTorch, compiled", "peer", record["torch"]
    yield from ((f"{name} *", "apart", ms) for name, ms in record["published"].items())
    yield from ((f"{name} \N{DAGGER}", "apart", ms) for name, ms in record["earlier"].items())


def text(x: float, y: float, kind: str, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{kind}">{escape(words)}</text>'


class Drawing:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.y = 0

    def line(self, kind: str, words: str) -> None:
        self.parts.append(text(0, self.y + 14, kind, words))
        self.y += PITCH

    def bar(self, name: str, kind: str, pieces: list[tuple[str, float]], figure: str) -> None:
        """Each piece has a class, and a share of the longest bar."""
        self.parts.append(text(LEFT - 8, self.y + 11, f"name {kind}", name))
        x = float(LEFT)
        for piece, share in pieces:
            size = f'width="{LONGEST * share:.1f}" height="{BAR}"'
            self.parts.append(f'<rect x="{x:.1f}" y="{self.y}" {size} rx="2" class="{piece}"/>')
            x += LONGEST * share
        self.parts.append(text(x + 6, self.y + 11, kind, figure))
        self.y += PITCH

    def svg(self, title: str) -> str:
        size = f'width="{WIDTH}" height="{self.y + 4}" viewBox="0 0 {WIDTH} {self.y + 4}"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img"><title>{escape(title)}</title>'
        return "\n".join([head, f"<style>{STYLE}</style>", *self.parts, "</svg>\n"])


def draw_turns(drawing: Drawing, model: str, records: dict[str, Json]) -> None:
    """`records` are one model's, by metric. A turn is the sum of its two measured parts."""
    drawing.line("bold", f"A whole turn of {model}, seconds: the prompt in orange, and then the reply")
    drawing.y += GAP
    steps = {name: ms for name, _, ms in bars(records["decode_ms"])}
    for prompt, reply, metric in TURNS:
        group = []
        for name, kind, figure in bars(records[metric]):
            reading = figure / 1e3 if metric.endswith("_ms") else prompt / figure
            # Prefill picks the first token.
            group.append((reading + (reply - 1) * steps[name] / 1e3, reading, name, kind))
        drawing.parts.append(text(0, drawing.y + 11, "bold", f"{prompt:,} tokens in, {reply} out"))
        longest = max(group)[0]
        for whole, reading, name, kind in sorted(group):
            pieces = [("prompt", reading / longest), (kind, (whole - reading) / longest)]
            drawing.bar(name, kind, pieces, f"{whole:.2f}")
        drawing.y += GAP


def draw_decode(drawing: Drawing, records: list[Json]) -> None:
    drawing.line("bold", "Decode at batch 1, tokens/s")
    drawing.y += GAP
    for record in records:
        group = sorted(bars(record), key=lambda bar: bar[2])
        drawing.parts.append(text(0, drawing.y + 11, "bold", record["label"]))
        for name, kind, ms in group:
            drawing.bar(name, kind, [(kind, group[0][2] / ms)], f"{1000 / ms:,.0f}")
        drawing.y += GAP


def main(source: str, target: str) -> None:
    rows = [row for row in json.loads(Path(source).read_text())["rows"] if row["soliton"] and len(list(bars(row))) > 1]
    decode = [row for row in rows if row["section"] == "decode"]
    models: dict[str, dict[str, Json]] = {}
    for row in rows:
        if row["section"] == "turn":
            models.setdefault(row["label"].partition(",")[0], {})[row["metric"]] = row
    wanted = {"decode_ms", *(metric for _, _, metric in TURNS)}
    turns = {model: records for model, records in models.items() if wanted <= set(records)}
    if not decode and not turns:
        sys.exit(f"{source} has no turn and no decode row with a peer; give bench/records.py --sections turn or decode")
    drawing = Drawing()
    for model, records in turns.items():
        draw_turns(drawing, model, records)
    if decode:
        draw_decode(drawing, decode)
    device = rows[0]["output"]["stats"]["device"].partition("(")[2].rstrip(")") or "device"
    drawing.line("", f"One {device}, with random weights. Decode follows 512 tokens. Each group has its own scale.")
    published = "* Published by its authors, at another context length. " if decode else ""
    drawing.line("", f"{published}\N{DAGGER} Measured by us in another run, on an H100.")
    Path(target).write_text(drawing.svg(f"Soliton on one {device}, beside its peers"), encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
