"""Write random blocks of each quantised format, with the numbers that the `gguf` package decodes from them.

Each `NAME.bin` in tests/fixtures/formats is the blocks of 2,048 numbers, and then those numbers as little-endian f32.
Each `NAME.encoded` is what ggml's quantiser makes of `weights.f32`. The argument is the path of libggml-base.so.
`grids.json` has a digest of each IQ format's levels. The grids themselves are written to crates/graph/src/format.
"""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quants

FORMATS = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4"]
GRIDS = ["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq1_s", "iq1_m"]
ENCODED = ["q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"]
NUMBERS = 2048


def fixture(name: str) -> bytes:
    """Any bits may occur, so scales are huge, subnormal and negative. Blocks that are not finite are left out."""
    kind = GGMLQuantizationType[name.upper()]
    length, size = GGML_QUANT_SIZES[kind]
    count = NUMBERS // length
    blocks = np.random.default_rng(int(kind)).integers(0, 256, (2 * count, size), dtype=np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        values = dequantize(blocks, kind)
    kept = np.flatnonzero(np.isfinite(values).all(axis=1))[:count]
    return bytes(blocks[kept].tobytes() + values[kept].astype("<f4").tobytes())


def grid(name: str) -> np.ndarray:
    """A row of levels for each entry."""
    kind = getattr(quants, name.upper())
    kind.init_grid()
    return np.asarray(kind.grid, dtype=np.int64).reshape(kind.grid_shape)


def entries(name: str) -> bytes:
    """Each as a u16 of digits, which are the ranks of its levels."""
    levels = grid(name)
    digits = np.searchsorted(np.unique(levels), levels)
    return bytes((digits << np.arange(0, 16, 16 // levels.shape[1])).sum(axis=1).astype("<u2").tobytes())


def digest(name: str) -> int:
    """IQ1's levels count in eighths: first with their delta added, and then with it taken away."""
    levels = grid(name)
    if name.startswith("iq1"):
        levels = np.concatenate([8 * levels + 1, 8 * levels - 1])
    total = 0
    for level in levels.flatten().tolist():
        total = (257 * total + level % 256) % 2**64
    return total


def encoded(ggml: ctypes.CDLL, name: str, weights: bytes) -> bytes:
    kind = GGMLQuantizationType[name.upper()]
    length, size = GGML_QUANT_SIZES[kind]
    count = len(weights) // 4
    out = ctypes.create_string_buffer(count // length * size)
    start, rows, columns = (ctypes.c_int64(number) for number in (0, 1, count))
    ggml.ggml_quantize_chunk(int(kind), weights, out, start, rows, columns, None)
    return out.raw


def main() -> None:
    folder = Path(__file__).parent / "fixtures" / "formats"
    folder.mkdir(exist_ok=True)
    for name in [*FORMATS, *GRIDS, "nvfp4"]:
        (folder / f"{name}.bin").write_bytes(fixture(name))
    (folder / "grids.json").write_text(json.dumps({name: digest(name) for name in GRIDS}, indent=2) + "\n")
    # The two IQ1 formats have one grid.
    (folder.parents[2] / "crates/graph/src/format/grids.bin").write_bytes(b"".join(map(entries, GRIDS[:-1])))

    # Heavy tails, as trained weights have.
    weights = (0.02 * np.random.default_rng(0).standard_t(5, 8192)).astype("<f4").tobytes()
    (folder / "weights.f32").write_bytes(weights)
    ggml = ctypes.CDLL(sys.argv[1])
    for name in ENCODED:
        (folder / f"{name}.encoded").write_bytes(encoded(ggml, name, weights))


if __name__ == "__main__":
    main()
