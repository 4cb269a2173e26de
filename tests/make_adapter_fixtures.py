"""Writes LoRA adapters with PEFT for the tiny checkpoints, and the logits that PEFT computes with them.

python tests/make_adapter_fixtures.py    # needs torch, transformers 5 and peft
"""

import json

import torch
from make_fixtures import FIXTURES, Json, write_json
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

TOKENS = [5, 70, 200]
STRIDE = 8
EVERY = {"target_modules": "all-linear"}
ADAPTERS: dict[str, Json] = {
    "llama": EVERY,
    "llama-bias": {"target_modules": ["q_proj", "v_proj", "lm_head"], "use_rslora": True},
    "qwen2": {**EVERY, "rank_pattern": {"down_proj": 3}, "alpha_pattern": {r"^model\.layers\.1\..*": 1}},
    "qwen3": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    # Through the multimodal class, so the names have `language_model`, and the vision tower is adapted too.
    "qwen3_5-ratio3": EVERY,
    # The base is what comes before the plus. Llama's head is tied, and Qwen3's is not.
    "llama+head": {"target_modules": ["v_proj", "lm_head"]},
    "llama+table": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    # Its logits are scaled after the head.
    "granite+head": {"target_modules": ["q_proj", "lm_head"]},
    "llama+tokens": {"target_modules": ["v_proj"], "trainable_token_indices": [200, 8]},
    "qwen3+tokens": {
        "target_modules": ["v_proj"],
        "trainable_token_indices": {"embed_tokens": [70, 5], "lm_head": [16, 8, 13]},
    },
    # PEFT takes this to mean the routers and the experts too.
    "qwen3_moe": EVERY,
    "granitemoe": {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "router.weight"]},
    "gpt_oss-bf16": {"target_modules": ["v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]},
    "gemma4-moe": {"target_modules": ["up_proj", "proj"], "target_parameters": ["experts.down_proj"]},
    "granite4": {"target_modules": ["input_linear", "output_linear"]},
}


@torch.no_grad()
def write(name: str, options: Json) -> None:
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if name.startswith("qwen3_5") else AutoModelForCausalLM
    base_name = name.partition("+")[0]
    base = auto.from_pretrained(FIXTURES / "models" / base_name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=2, lora_alpha=4, task_type="CAUSAL_LM", **options)).eval()
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            weight.normal_(0, 0.1)
        elif "lora_embedding_A" in key or "trainable_tokens_delta" in key:
            weight.add_(0.05 * torch.randn_like(weight))
    folder = FIXTURES / "adapters" / name
    # By default PEFT also saves the whole of an adapted head, which is large.
    model.save_pretrained(folder, save_embedding_layers="auto" if name == "llama+head" else False)
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": base_name, "target_modules": sorted(config["target_modules"])}
    config["target_parameters"] = config["target_parameters"] and sorted(config["target_parameters"])
    write_json(folder / "adapter_config.json", config)
    logits = model(torch.tensor([TOKENS])).logits.flatten()[::STRIDE]
    write_json(folder / "logits.json", [round(logit, 6) for logit in logits.tolist()])


if __name__ == "__main__":
    for name, options in ADAPTERS.items():
        write(name, options)
