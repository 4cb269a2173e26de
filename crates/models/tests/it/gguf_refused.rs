//! GGUF files that are damaged, or that Soliton would not compute correctly.

use std::fs;
use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use soliton_models::{Checkpoint, Placement, Result};
use tempfile::TempDir;

use crate::gguf_file::{Gguf, QWEN2_PARTS, Raw, Stored, copy_into, open_bytes};
use crate::support::{assert_refused, open};

const QUERY: &str = "blk.0.attn_q.weight";

static LLAMA: LazyLock<Gguf> = LazyLock::new(|| Gguf::of("llama-q8_0"));
static FILES: LazyLock<[Gguf; 4]> = LazyLock::new(|| {
    let merging = Gguf::with_vocabulary("byte-level").set("tokenizer.ggml.pre", "gpt-2");
    [llama(), Gguf::of("qwen3"), merging, Gguf::with_vocabulary("sentencepiece")]
});

fn llama() -> Gguf {
    LLAMA.clone()
}

#[test]
fn absurd_counts_lengths_and_nesting_are_refused_before_they_are_allocated() {
    for (at, things) in [(8, "tensors"), (16, "metadata keys"), (24, "bytes")] {
        let mut bytes = llama().bytes();
        bytes[at..at + 8].copy_from_slice(&(1u64 << 60).to_le_bytes());
        assert_refused(open_bytes(&bytes), &["damaged", "1152921504606846976", things]);
    }
    let nested = (0..1000).fold(Raw::list(&[true]), |inner, _| Raw::array(9, 1, &inner.1));
    for (value, words) in [
        (Raw(8, u64::MAX.to_le_bytes().into()), "18446744073709551615 bytes"),
        (Raw::array(10, 1 << 61, &[]), "values, but the file has only"),
        (Raw::array(0, 3 << 20, &vec![0; 3 << 20]), "more than a header may hold"),
        (Raw::array(13, 0, &[]), "unknown type 13"),
        (nested, "nested"),
    ] {
        assert_refused(llama().set("notes", value).open(), &["\"notes\"", words]);
    }
}

#[test]
fn a_tensor_that_cannot_be_where_or_what_it_claims_is_named() {
    let refused = |edit: fn(&mut Stored), words| assert_refused(llama().edit(QUERY, edit).open(), &[QUERY, words]);
    refused(|tensor| tensor.offset = Some(1 << 20), "but the file has only");
    refused(|tensor| tensor.offset = Some(u64::MAX - 31), "but the file has only");
    refused(|tensor| tensor.offset = Some(33), "multiple of 32");
    refused(|tensor| tensor.offset = Some(64), "overlaps");
    refused(|tensor| tensor.shape = vec![1 << 32, 1 << 32], "impossible shape");
    refused(|tensor| tensor.shape = vec![64, 0], "impossible shape");
    refused(|tensor| tensor.shape = vec![1; 5], "5 dimensions");
    refused(|tensor| tensor.shape = vec![48, 64], "Q8_0 needs a multiple of 32");
    refused(|tensor| tensor.shape = vec![32, 128], "needs [64, 64]");
    refused(|tensor| tensor.kind = 34, "is TQ1_0, but the supported types are");
    refused(|tensor| tensor.kind = 999, "unknown type 999");
    assert_refused(llama().copy(QUERY, QUERY).open(), &[QUERY, "twice"]);
    assert_refused(llama().without(QUERY).open(), &["no tensor", QUERY]);
    assert_refused(llama().edit("output_norm.weight", |norm| norm.kind = 8).open(), &["only matrices"]);
    assert_refused(llama().edit("rope_freqs.weight", |factors| factors.data.fill(0)).open(), &["rope_freqs"]);
}

#[test]
fn a_tensor_with_no_use_is_refused() {
    for name in ["blk.1.attn_q.bias", "blk.2.attn_norm.weight", "rope_factors_long.weight"] {
        assert_refused(llama().copy("output_norm.weight", name).open(), &["no place", name]);
    }
}

#[test]
fn other_containers_are_refused_by_name() {
    for (version, words) in [(1, "version 1"), (4, "version 4"), (3 << 24, "big-endian")] {
        assert_refused(Gguf { version, ..llama() }.open(), &[words, "versions 2 and 3"]);
    }
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    for (text, words) in [("", "cut off"), ("<html>", "not a GGUF"), ("version https://git-lfs", "git lfs pull")] {
        fs::write(&path, text).unwrap();
        assert_refused(open(&path), &["model.gguf", words]);
    }
}

#[test]
fn a_setting_that_is_wrong_or_unsupported_is_refused_by_its_own_key() {
    let cases: [(&str, Raw, &str); 22] = [
        ("general.architecture", "gemma3".into(), "\"gemma3\", but the supported architectures are llama"),
        ("general.type", "adapter".into(), "whole language model"),
        ("prism.hadamard.version", 1.into(), "equations"),
        ("llama.attention.head_count_kv", Raw::list(&[2, 0]), "whole number"),
        ("general.alignment", 24.into(), "power of two"),
        ("general.sampling.top_p", 7.0.into(), "from 0.0 to 1.0"),
        ("llama.expert_count", 8.into(), "mixtures of experts"),
        ("llama.attention.sliding_window", 128.into(), "not supported"),
        ("llama.attention.causal", false.into(), "not supported"),
        ("llama.attention.scale", 0.5.into(), "not supported"),
        ("llama.attention.value_length", 8.into(), "key head, 16"),
        ("llama.rope.dimension_count", 8.into(), "key head, 16"),
        ("llama.rope.scaling.type", "longrope".into(), "none, linear and yarn"),
        ("llama.rope.freq_base", f32::NAN.into(), "NaN"),
        ("llama.block_count", u32::MAX.into(), "from 1 to 1024"),
        ("llama.feed_forward_length", Raw::list(&[80, 96]), "whole number"),
        ("tokenizer.ggml.model", "t5".into(), "gpt2, llama and gemma4"),
        ("tokenizer.ggml.pre", "falcon".into(), "\"falcon\", but the supported pre-tokenisers are"),
        ("tokenizer.ggml.normalizer.lowercase", true.into(), "not supported"),
        ("tokenizer.ggml.token_type", Raw::list(&[1]), "each of the 259 tokens"),
        ("tokenizer.ggml.tokens", Raw::list(&[1]), "list of strings"),
        ("tokenizer.ggml.bos_token_id", 259.into(), "add_bos_token"),
    ];
    for (key, value, words) in cases {
        assert_refused(llama().set(key, value).open(), &[key, words]);
    }
    for key in ["general.architecture", "llama.block_count", "llama.context_length", "tokenizer.ggml.pre"] {
        assert_refused(llama().without(key).open(), &[key]);
    }
}

#[test]
fn a_damaged_tokenizer_is_refused() {
    for merge in ["ab", "a b", "<|endoftext|> <|endoftext|>"] {
        assert_refused(llama().set("tokenizer.ggml.merges", Raw::list(&[merge])).open(), &["damaged tokenizer"]);
    }
    assert_refused(llama().set("tokenizer.ggml.tokens", Raw::list(&["a"; 259])).open(), &["tokens 0 and 1"]);
    assert_refused(FILES[2].clone().without("tokenizer.ggml.merges").open(), &["merges", "missing"]);
}

#[test]
fn a_part_that_is_missing_misplaced_or_renamed_is_named() {
    let folder = TempDir::new().unwrap();
    let [first, second, third] = QWEN2_PARTS.map(|name| folder.path().join(name));
    copy_into(folder.path(), &QWEN2_PARTS[..2]);
    assert_refused(open(&first), &[QWEN2_PARTS[2], "missing"]);
    fs::copy(&second, &third).unwrap();
    assert_refused(open(&first), &["split."]);
    assert_refused(open_bytes(&fs::read(first).unwrap()), &["one of 3 parts", "-00001-of-00003"]);
}

/// Whatever opens can be used.
fn use_or_refuse(opened: Result<Checkpoint>) {
    let Ok(checkpoint) = opened else { return assert_refused(opened, &[]) };
    for spec in checkpoint.graph.weights() {
        let tensor = checkpoint.weights.tensor(spec).unwrap();
        assert_eq!(tensor.data.len(), spec.rows * tensor.format.row_bytes(spec.columns));
    }
    assert!(checkpoint.end_tokens.iter().all(|token| token.index() < checkpoint.graph.vocab()));
    if let Ok(tokenizer) = checkpoint.tokenizer() {
        let tokens = tokenizer.encode("It's 孤立子 <s>", Placement::Start).unwrap_or_default();
        assert!(tokens.iter().all(|token| token.index() < checkpoint.graph.vocab()));
        tokenizer.decode(&tokens);
    }
}

fn values() -> impl Strategy<Value = Raw> {
    prop_oneof![
        select(&[0, 1, 2, 3, 7, 64, 258, 1 << 16, u32::MAX][..]).prop_map(Raw::from),
        any::<u32>().prop_map(|bits| f32::from_bits(bits).into()),
        any::<bool>().prop_map(Raw::from),
        select(&["", "llama", "gpt2", "qwen3", "yarn", "\n"][..]).prop_map(Raw::from),
        vec(0..7u32, 1..4).prop_map(|numbers| Raw::list(&numbers)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_file_cut_anywhere_is_refused(end in prop_oneof![4..7000usize, 7000..LLAMA.bytes().len()]) {
        assert_refused(open_bytes(&LLAMA.bytes()[..end]), &["truncated"]);
    }

    #[test]
    fn changed_bytes_give_a_usable_model_or_one_line(file in 0..4usize, changes in vec(any::<(Index, u8)>(), 1..4)) {
        let mut bytes = FILES[file].bytes();
        let header = bytes.len() - FILES[file].tensors.iter().map(|tensor| tensor.data.len()).sum::<usize>();
        for (at, byte) in changes {
            bytes[at.index(header)] = byte;
        }
        use_or_refuse(open_bytes(&bytes));
    }

    #[test]
    fn changed_values_give_a_usable_model_or_one_line(file in 0..4usize, key: Index, value in values()) {
        let key = &key.get(&FILES[file].keys).0;
        use_or_refuse(FILES[file].clone().set(key, value).open());
    }
}
