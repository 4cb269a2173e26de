"""Write a tiny Qwen3 mixture whose matrices are in each layout of FP8 and NVFP4, as its makers' own code writes it.

`expected.json` has a digest of the f32 bits that the same code decodes from each. It needs nvidia-modelopt,
compressed-tensors and transformers.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

# A module's tensors by the ends of their names, and what they decode to.
Quantised = tuple[dict[str, torch.Tensor], torch.Tensor]

FP8 = torch.float8_e4m3fn
WIDTH, HEADS, HEAD, INNER, EXPERTS, VOCAB = 256, 3, 64, 64, 2, 24


def block_scales(weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 440


def transformers_blocks(weight: torch.Tensor) -> Quantised:
    scale = block_scales(weight).bfloat16()
    each = scale.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(FP8)
    return {"weight": codes, "weight_scale_inv": scale}, Fp8Dequantize(None)._dequantize_one(
        codes, scale, torch.float32
    )


def compressed_fp8(weight: torch.Tensor, scale: torch.Tensor, **how: object) -> Quantised:
    args = QuantizationArgs(num_bits=8, type="float", **how)
    codes = quantize(weight, scale.float(), None, args, dtype=FP8)
    return {"weight": codes, "weight_scale": scale}, dequantize(codes, scale.float(), args=args, dtype=torch.float32)


def compressed_blocks(weight: torch.Tensor) -> Quantised:
    return compressed_fp8(weight, block_scales(weight), strategy="block", block_structure=[128, 128])


def compressed_channels(weight: torch.Tensor) -> Quantised:
    return compressed_fp8(weight, (weight.abs().amax(1, keepdim=True) / 448).bfloat16(), strategy="channel")


def modelopt_tensor(weight: torch.Tensor) -> Quantised:
    codes, scale = FP8QTensor.quantize(weight)
    tensors = {"weight": codes._quantized_data, "weight_scale": scale.reshape(()), "input_scale": torch.tensor(0.1)}
    return tensors, codes.dequantize(torch.float32, scale=scale)


def modelopt_nvfp4(weight: torch.Tensor) -> Quantised:
    codes, scale, second = NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    return tensors, codes.dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})


def compressed_nvfp4(weight: torch.Tensor) -> Quantised:
    args = QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16, scale_dtype=FP8)
    divisor = generate_gparam(weight.min(), weight.max())
    groups = weight.unflatten(1, (-1, 16))
    scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), args, divisor)
    codes = pack_fp4_to_uint8(quantize(weight, scale.float(), None, args, global_scale=divisor))
    tensors = {"weight_packed": codes, "weight_scale": scale.to(FP8), "weight_global_scale": divisor}
    levels = unpack_fp4_from_uint8(codes, *weight.shape, dtype=torch.float32)
    decoded = dequantize(levels, scale.to(FP8).float(), args=args, global_scale=divisor, dtype=torch.float32)
    return tensors | {"input_global_scale": torch.ones(1)}, decoded


def digest(values: torch.Tensor) -> int:
    """Zeros count without their signs, on which the implementations differ."""
    total = 0
    for bits in (values + 0.0).flatten().view(torch.int32).tolist():
        total = (1_000_003 * total + bits % 2**32) % 2**64
    return total


def main() -> None:
    torch.manual_seed(0)
    folder = Path(__file__).parent / "fixtures" / "quantised"
    Qwen3MoeConfig(
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        num_key_value_heads=1,
        head_dim=HEAD,
        moe_intermediate_size=INNER,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        num_hidden_layers=1,
        vocab_size=VOCAB,
        max_position_embeddings=64,
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
    ).save_pretrained(folder)

    layer = "model.layers.0."
    norms = {"model.norm": WIDTH, f"{layer}input_layernorm": WIDTH, f"{layer}post_attention_layernorm": WIDTH}
    norms |= {f"{layer}self_attn.q_norm": HEAD, f"{layer}self_attn.k_norm": HEAD}
    tensors = {f"{name}.weight": torch.ones(size).bfloat16() for name, size in norms.items()}
    tensors["model.embed_tokens.weight"] = torch.randn(VOCAB, WIDTH).bfloat16()
    tensors[f"{layer}mlp.gate.weight"] = (torch.randn(EXPERTS, WIDTH) / 16).bfloat16()

    # The queries' blocks are cut short at their edge.
    modules: list[tuple[str, int, int, Callable[[torch.Tensor], Quantised]]] = [
        (f"{layer}self_attn.q_proj", HEADS * HEAD, WIDTH, compressed_blocks),
        (f"{layer}self_attn.k_proj", HEAD, WIDTH, compressed_channels),
        (f"{layer}self_attn.v_proj", HEAD, WIDTH, modelopt_tensor),
        (f"{layer}self_attn.o_proj", WIDTH, HEADS * HEAD, modelopt_nvfp4),
        (f"{layer}mlp.experts.gate_proj", INNER, WIDTH, modelopt_nvfp4),
        (f"{layer}mlp.experts.up_proj", INNER, WIDTH, compressed_nvfp4),
        (f"{layer}mlp.experts.down_proj", WIDTH, INNER, transformers_blocks),
        ("lm_head", VOCAB, WIDTH, compressed_nvfp4),
    ]
    expected = {}
    for slot, rows, columns, quantiser in modules:
        experts = [slot.replace("experts.", f"experts.{expert}.") for expert in range(EXPERTS)]
        decoded = []
        for module in dict.fromkeys(experts):
            parts, values = quantiser(torch.randn(rows, columns) * (0.5 + torch.rand(rows, 1)) / columns**0.5)
            tensors |= {f"{module}.{end}": part.contiguous() for end, part in parts.items()}
            decoded.append(values)
        expected[f"{slot}.weight"] = digest(torch.cat(decoded))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main()
