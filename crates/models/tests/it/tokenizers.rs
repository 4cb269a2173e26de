//! Text becomes the ids that transformers gives.

use serde_json::json;
use soliton_graph::TokenId;
use soliton_models::Placement::{Continuation, Rendered, Start, Verbatim};
use soliton_models::{Gap, Infill, ThinkTags};

use crate::support::{self, Scratch, TOKENIZERS, assert_refused, fixture, greeting, ids, items, open, read_json};

#[test]
fn ids_and_text_are_those_of_transformers_with_no_truncation_or_padding() {
    for name in TOKENIZERS {
        let tokenizer = support::tokenizer(name);
        for case in items(&read_json(&fixture(&format!("tokenizers/{name}/expected.json")))) {
            let text = case["text"].as_str().unwrap();
            assert_eq!(tokenizer.encode(text, Start).unwrap(), ids(&case["ids"]), "{name}: {text:?}");
            assert_eq!(tokenizer.decode(&ids(&case["ids"])), case["decoded"], "{name}: {text:?}");
        }
    }
}

#[test]
fn a_sequence_has_exactly_one_bos_whether_or_not_its_text_spells_one() {
    for name in TOKENIZERS {
        let tokenizer = support::tokenizer(name);
        let bos = tokenizer.token_id("<s>").unwrap();
        for text in ["It was", "<s>It was", "<|im_start|>It", "<s>", ""] {
            for (placement, expected) in [(Start, &[0][..]), (Rendered, &[0]), (Continuation, &[])] {
                let tokens = tokenizer.encode(text, placement).unwrap();
                let found: Vec<usize> = (0..tokens.len()).filter(|&at| tokens[at] == bos).collect();
                assert_eq!(found, expected, "{name}: {text:?} as {placement:?}");
            }
        }
    }
}

/// The ids are those of Python's `tokenizers`, with `add_special_tokens=False`.
#[test]
fn a_verbatim_text_keeps_its_leading_space_and_the_bos_that_it_spells() {
    for (name, text, expected) in [
        ("sentencepiece", "hi", json!([281, 269, 270])),
        ("sentencepiece", "<s>hi", json!([326, 281, 269, 270])),
        ("metaspace", "hi", json!([281, 269, 270])),
        ("metaspace", "<s>hi", json!([326, 269, 270])),
    ] {
        assert_eq!(support::tokenizer(name).encode(text, Verbatim).unwrap(), ids(&expected), "{name}: {text}");
    }
}

#[test]
fn a_template_that_writes_the_bos_gives_one() {
    let checkpoint = open(&fixture("models/llama")).unwrap();
    let prompt = checkpoint.chat_template().unwrap().render(&greeting()).unwrap();
    assert!(prompt.starts_with("<|endoftext|><|im_start|>"));
    assert_eq!(checkpoint.tokenizer().unwrap().encode(&prompt, Rendered).unwrap()[..2], [258, 256].map(TokenId));
}

/// SmolLM2 calls `<|im_start|>` its BOS, and its tokenizer never adds it.
#[test]
fn a_bos_that_the_tokenizer_never_adds_is_neither_added_nor_removed() {
    let checkpoint =
        Scratch::of("qwen3").set("tokenizer_config.json", json!({"bos_token": "<|im_start|>"})).open().unwrap();
    let tokenizer = checkpoint.tokenizer().unwrap();
    for placement in [Start, Rendered, Continuation] {
        assert_eq!(tokenizer.encode("!", placement).unwrap(), [TokenId(0)]);
        assert_eq!(tokenizer.encode("<|im_start|>!", placement).unwrap(), [256, 0].map(TokenId));
    }
}

#[test]
fn appended_text_gains_no_space_and_loses_none() {
    for name in TOKENIZERS {
        let tokenizer = support::tokenizer(name);
        for more in ["s", " seen", "\n", "  é", ""] {
            let tokens = [("It wa", Start), (more, Continuation)].map(|(text, at)| tokenizer.encode(text, at).unwrap());
            assert_eq!(tokenizer.decode(&tokens.concat()), format!("It wa{more}"), "{name}");
        }
    }
}

#[test]
fn tokens_that_only_the_tokenizer_config_lists_are_added() {
    let added =
        json!({"260": {"content": "</think>", "special": false}, "259": {"content": "<think>", "special": false}});
    let checkpoint =
        Scratch::of("qwen3").set("tokenizer_config.json", json!({"added_tokens_decoder": added})).open().unwrap();
    let tokenizer = checkpoint.tokenizer().unwrap();
    let tokens = tokenizer.encode("<think></think>", Start).unwrap();
    assert_eq!(tokens, [259, 260].map(TokenId));
    assert_eq!(tokenizer.decode(&tokens), "<think></think>");
}

#[test]
fn the_oldest_layout_names_its_end_token_in_the_special_tokens_map() {
    let scratch = Scratch::of("qwen3");
    scratch.write("special_tokens_map.json", json!({"eos_token": {"content": "<|endoftext|>"}}).to_string());
    assert_eq!(scratch.open().unwrap().end_tokens, [257, 258].map(TokenId));
}

#[test]
fn a_token_that_the_model_lacks_is_refused_only_when_a_text_has_it() {
    let checkpoint = Scratch::of("llama").set("tokenizer_config.json", json!({"pad_token": "<pad>"})).open().unwrap();
    let tokenizer = checkpoint.tokenizer().unwrap();
    assert_eq!(tokenizer.encode("pad", Start).unwrap().len(), 4);
    assert_refused(tokenizer.encode("<pad>", Start), &["<pad>", "id 259", "only 259 tokens"]);
}

#[test]
fn a_decoder_of_another_kind_is_refused_by_name() {
    let decoder = json!({"type": "WordPiece", "prefix": "##", "cleanup": true});
    assert_refused(Scratch::of("llama").set("tokenizer.json", json!({"decoder": decoder})).open(), &["WordPiece"]);
}

#[test]
fn reasoning_between_special_tokens_is_shown_between_think_tags() {
    for (tags, reply) in [
        (&["<|channel>", "<channel|>"][..], "<|channel>thought\nHm\n<channel|>Yes"),
        (&["[THINK]", "[/THINK]"], "[THINK]Hm[/THINK]Yes"),
        (
            &["<|start|>", "<|channel|>", "<|message|>", "<|end|>"],
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        ),
    ] {
        let added = (259..).zip(tags).map(|(id, tag)| (format!("{id}"), json!({"content": tag, "special": true})));
        let config = json!({"added_tokens_decoder": serde_json::Value::from_iter(added)});
        let checkpoint = Scratch::of("qwen3").set("tokenizer_config.json", config).open().unwrap();
        let tokenizer = checkpoint.tokenizer().unwrap();
        let (mut stream, mut think_tags) = (tokenizer.detokenizer(&[]), ThinkTags::new(tokenizer).unwrap());
        let tokens = tokenizer.encode(reply, Start).unwrap();
        let shown: String = tokens.into_iter().map(|token| think_tags.push(token, stream.push(token))).collect();
        assert_eq!((&*shown, ThinkTags::answer(&shown)), ("<think>\nHm\n</think>\n\nYes", "Yes"));
    }
    assert!(ThinkTags::new(Scratch::of("qwen3").open().unwrap().tokenizer().unwrap()).is_none());
}

#[test]
fn a_gap_has_one_bos_and_its_suffix_no_leading_space() {
    const MARKERS: [&str; 3] = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"];
    for name in TOKENIZERS {
        let mut json = read_json(&fixture(&format!("tokenizers/{name}/tokenizer.json")));
        let spare = json["added_tokens"].as_array_mut().unwrap().iter_mut().filter(|token| token["content"] != "<s>");
        spare.zip(MARKERS).for_each(|(token, marker)| token["content"] = marker.into());
        let scratch = Scratch::with_tokenizer(name);
        let checkpoint =
            scratch.write("tokenizer.json", json.to_string()).remove("tokenizer_config.json").open().unwrap();
        let tokenizer = checkpoint.tokenizer().unwrap();
        let infill = Infill::new(tokenizer, checkpoint.graph.vocab()).unwrap();
        let [prefix, suffix, middle] = MARKERS.map(|marker| vec![tokenizer.token_id(marker).unwrap()]);
        let encode = |text, placement| tokenizer.encode(text, placement).unwrap();
        let expected =
            [encode("", Rendered), prefix, encode("It", Verbatim), suffix, encode("was", Continuation), middle];
        assert_eq!(infill.prompt(Gap { prefix: "It", suffix: "was", files: &[] }, true).unwrap(), expected.concat());

        let mut spelt = infill.prompt(Gap { prefix: "<s>", suffix: "<fim_middle>", files: &[] }, false).unwrap();
        spelt.retain(|token| !infill.end_tokens().contains(token));
        assert_eq!(tokenizer.decode(&spelt).trim_start(), "<s><fim_middle>", "{name}");
    }
}
