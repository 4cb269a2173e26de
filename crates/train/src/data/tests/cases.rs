//! Small files, each of a kind that is easily misread.

use super::{Bench, assert_refused, fixture, marked, taught};
use crate::data::{Dataset, Result};

fn case(bench: &Bench, name: &str) -> Result<Dataset> {
    bench.read(fixture("data/cases").join(name))
}

#[test]
fn each_file_teaches_all_that_it_holds() {
    let bench = Bench::terse();
    for (name, exchanges) in [
        ("capital-field.json", &[("Translate to French\n\nGood morning", "Bonjour")][..]),
        ("prompt-with-input.jsonl", &[("Translate to French\n\nGood morning", "Bonjour")]),
        ("context-with-output.jsonl", &[("Who won?\n\nAnn beat Bob.", "Ann")]),
        ("text-with-completion.jsonl", &[("I loved it", "positive")]),
        ("tab-separated.txt", &[("Hi", "Yo")]),
        ("pandas.json", &[("a", "x"), ("b", "y")]),
        ("wrapped.json", &[("a", "b")]),
        ("nan.jsonl", &[("Hi", "x")]),
    ] {
        let wanted: Vec<_> = exchanges.iter().map(|(prompt, reply)| taught(prompt, reply)).collect();
        assert_eq!(marked(&case(&bench, name).unwrap()), wanted, "{name}");
    }
    let typed = [0, 1, 2, 3].map(|index| taught(&format!("hi {index}"), "<think>\nr\n</think>\n\nyo"));
    assert_eq!(marked(&case(&bench, "json-typed.parquet").unwrap()), typed);
    let questions = marked(&case(&bench, "questions.csv").unwrap());
    assert_eq!(questions.len(), 18);
    assert_eq!(questions[0], taught("I was charged twice", "TEAM=billing"));
    assert_eq!(questions[17], taught("Rename my workspace", "TEAM=account"));
}

#[test]
fn a_rejected_or_empty_answer_is_dropped_and_counted() {
    for (bench, name, reason) in [
        (Bench::terse().columns("keep=label"), "rejected-answer.jsonl", "marked as not to be learnt"),
        (Bench::terse(), "empty-answer.jsonl", "empty reply"),
    ] {
        assert_refused(case(&bench, name), &["nothing to learn", "1 record", reason, "line 1"]);
        let paths = [name, "wrapped.json"].map(|name| fixture("data/cases").join(name));
        let dataset = Dataset::open(&paths, &bench.checkpoint, &bench.options).unwrap();
        assert_eq!(marked(&dataset), [taught("a", "b")]);
        assert!(dataset.profile().left_out[0].contains(reason));
        assert_eq!(crate::data::Feed::new(&dataset, super::IN_ORDER).unwrap().summary().dropped, 1);
    }
}

#[test]
fn reasoning_is_learnt_unless_thinking_is_off() {
    for template in ["smollm2", "qwen2_5"] {
        let mut bench = Bench::chat(template);
        let samples = marked(&case(&bench, "reasoning.jsonl").unwrap());
        assert!(samples[0].ends_with("assistant\n[<think>\nadd them\n</think>\n\n4<|im_end|>]"), "{samples:?}");
        bench.options.thinking = Some(false);
        let dataset = case(&bench, "reasoning.jsonl").unwrap();
        assert!(marked(&dataset)[0].ends_with("assistant\n[4<|im_end|>]"));
        assert!(dataset.profile().left_out[0].contains("the reasoning of 1 record"));
    }
    let mut bench = Bench::base();
    bench.checkpoint.load_chat_template(&fixture("data/cases/strips-reasoning.jinja")).unwrap();
    let wanted = ["[U]2+2?[A]<think>\n[add them\n</think>\n\n4<|im_end|>]"];
    assert_eq!(marked(&case(&bench, "reasoning.jsonl").unwrap()), wanted);
    assert_eq!(bench.marked(serde_json::json!({"prompt": "2+2?", "completion": "<think>add them</think>4"})), wanted);
}

#[test]
fn reasoning_that_a_template_shuts_out_stops_the_run_with_a_way_to_go_on() {
    let mut bench = Bench::with_template(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{{ '<think></think>' if add_generation_prompt }}",
    );
    assert_refused(case(&bench, "reasoning.jsonl"), &["line 1", "reasoning", "--think off"]);
    bench.options.thinking = Some(false);
    assert_eq!(marked(&case(&bench, "reasoning.jsonl").unwrap()), ["2+2?<|im_end|><think></think>[4<|im_end|>]"]);
}

#[test]
fn functions_are_tools() {
    let [sample] = &marked(&case(&Bench::chat("qwen2_5"), "legacy-functions.jsonl").unwrap())[..] else { panic!() };
    assert!(
        sample.contains("<tools>\n{\"type\": \"function\", \"function\": {\"name\": \"w\"}}\n</tools>"),
        "{sample}"
    );
    assert!(sample.contains("[<tool_call>\n{\"name\": \"w\", \"arguments\": {}}\n</tool_call><|im_end|>]"), "{sample}");
}

#[test]
fn yaml_is_refused_whatever_its_name() {
    let bench = Bench::terse();
    assert_refused(case(&bench, "chats.yaml"), &["chats.yaml", "YAML"]);
    assert_refused(bench.open("chats.txt", std::fs::read(fixture("data/cases/chats.yaml")).unwrap()), &["YAML"]);
}
