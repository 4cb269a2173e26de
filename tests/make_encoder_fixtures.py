"""Writes tests/fixtures/encoders: tiny encoders with random weights, and what sentence-transformers makes of them.

Needs torch, transformers and sentence-transformers. Two of the models are written as the published ones were, with
older releases, and two are saved by the installed release.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

ROOT = Path(__file__).parent / "fixtures/encoders"
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789.,?:"
WORDS = ["the", "sky", "is", "blue", "why", "light", "air", "sea", "salt", "query"]
QUERY = "Why is the sky blue?"
TEXTS = [QUERY, "", " Café  air,\n東京 <pad> [PAD] sea ", "Salt.", "The sea is salt: the air is light."]
LONG = "The air scatters blue light, and the sea is salt. " * 6
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}


def word_pieces() -> Any:
    entries = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    return transformers.BertTokenizer({entry: index for index, entry in enumerate(entries)}, model_max_length=48)


def unigrams() -> Any:
    special = [(entry, 0.0) for entry in ["<s>", "<pad>", "</s>", "<unk>"]]
    pieces = [(f"▁{word}", -2.0) for word in WORDS] + [(letter, -4.0) for letter in f"▁{LETTERS}"]
    return transformers.XLMRobertaTokenizer([*special, *pieces, ("<mask>", 0.0)], model_max_length=48)


def byte_level() -> Any:
    """As Qwen3-Embedding's, it ends each text with a token."""
    entries = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    core = Tokenizer(models.BPE({entry: index for index, entry in enumerate(entries)}, []))
    core.normalizer = normalizers.NFC()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 256)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<|endoftext|>", padding_side="left")


def randomise(model: Any) -> Any:
    """Gains and biases are perturbed, so that a dropped term shows."""
    for name, weight in model.named_parameters():
        spread = weight.shape[1] ** -0.5 if weight.dim() == 2 else 0.2
        weight.data = torch.randn_like(weight) * spread + float(name.lower().endswith("norm.weight"))
    return model


def save(name: str, model: Any, tokenizer: Any, dtype: torch.dtype = torch.float32) -> Path:
    folder = ROOT / name
    randomise(model).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def write_old_modules(folder: Path, mode: str) -> None:
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    write(folder / "modules.json", listed)
    switches = {f"pooling_mode_{name}": name == mode for name in ["cls_token", "mean_tokens", "lasttoken"]}
    write(folder / "1_Pooling/config.json", {"word_embedding_dimension": 32, **switches})


def rounded(numbers: Any) -> Any:
    return numbers.astype(float).round(7).tolist()


def expect_embeddings(folder: Path) -> None:
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    prompt = model.prompts.get(model.default_prompt_name) or ""
    expected = {
        "context": model.max_seq_length,
        "texts": TEXTS,
        "tokens": [model.tokenizer(prompt + text)["input_ids"] for text in TEXTS],
        "embeddings": rounded(model.encode(TEXTS, batch_size=1)),
        "as_queries": rounded(model.encode(TEXTS, batch_size=1, prompt_name="query")),
        "long": LONG,
        "long_tokens": len(model.tokenizer(prompt + LONG)["input_ids"]),
        "truncated": rounded(model.encode(LONG)),
    }
    write(folder / "expected.json", expected)


def expect_scores(folder: Path) -> None:
    model = CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    # transformers takes an empty second text for none, unless it is in a batch.
    scores = model.predict([(QUERY, text) for text in TEXTS])
    cut = [(QUERY, LONG), (LONG, QUERY), (LONG, LONG[4:] + LONG)]
    expected = {"query": QUERY, "texts": TEXTS, "scores": rounded(scores), "long": cut}
    write(folder / "expected.json", {**expected, "truncated": rounded(model.predict(cut))})


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(ROOT, ignore_errors=True)
    bert = {**SIZES, "vocab_size": len(word_pieces()), "max_position_embeddings": 48}
    roberta = {**SIZES, "vocab_size": len(unigrams()), "max_position_embeddings": 50, "type_vocab_size": 1}

    folder = save("bert", transformers.BertModel(transformers.BertConfig(**bert)), word_pieces())
    write_old_modules(folder, "mean_tokens")
    write(folder / "sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": False})
    expect_embeddings(folder)

    sizes = {**SIZES, "vocab_size": 257, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 72}
    folder = save("qwen3", transformers.Qwen3Model(transformers.Qwen3Config(**sizes)), byte_level(), torch.bfloat16)
    write_old_modules(folder, "lasttoken")
    write(folder / "config_sentence_transformers.json", {"prompts": {"query": "Find it\nQuery:", "document": ""}})
    expect_embeddings(folder)

    folder = save("xlm-roberta", transformers.XLMRobertaModel(transformers.XLMRobertaConfig(**roberta)), unigrams())
    stack = [
        modules.Transformer(str(folder)),
        modules.Pooling(32, "mean", include_prompt=False),
        randomise(modules.Dense(32, 24)),
    ]
    prompts = {"query": "query: ", "passage": "sea: "}
    model = SentenceTransformer(modules=stack, prompts=prompts, default_prompt_name="passage", device="cpu")
    model.save(str(folder), create_model_card=False)
    expect_embeddings(folder)

    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    config = transformers.BertConfig(**bert, num_labels=1, **identity)
    expect_scores(save("bert-reranker", transformers.BertForSequenceClassification(config), word_pieces()))

    config = transformers.XLMRobertaConfig(**roberta, num_labels=1)
    classifier = transformers.XLMRobertaForSequenceClassification(config)
    folder = save("xlm-roberta-reranker", classifier, unigrams(), torch.float16)
    CrossEncoder(str(folder), device="cpu").save(str(folder), create_model_card=False)
    expect_scores(folder)


if __name__ == "__main__":
    main()
