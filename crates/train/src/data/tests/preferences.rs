//! Pairs and labels, in the layouts that TRL and others give them.

use serde_json::{Value, json};

use super::{Bench, IN_ORDER, assert_refused, epoch, lines, marked, taught};
use crate::data::{Feed, Layout, Objective};

/// The user and the assistant in turn.
fn chat(texts: &[&str]) -> Value {
    texts
        .iter()
        .zip(["user", "assistant"].iter().cycle())
        .map(|(text, role)| json!({"role": role, "content": text}))
        .collect()
}

fn reply(text: &str) -> Value {
    json!([{"role": "assistant", "content": text}])
}

fn pair() -> Value {
    json!({"prompt": "Q", "chosen": "A", "rejected": "B"})
}

#[test]
fn every_layout_of_a_pair_gives_the_same_samples() {
    let bench = Bench::terse();
    let expected = bench.records(&[pair()]);
    assert_eq!((marked(&expected), expected.objective()), (vec![taught("Q", "A"), taught("Q", "B")], Objective::Dpo));
    assert_eq!(epoch(&expected, IN_ORDER)[0].weights, [1.0, -1.0]);
    let [chosen, rejected] = [chat(&["Q", "A"]), chat(&["Q", "B"])];
    let gpt = |text| json!({"from": "gpt", "value": text});
    for record in [
        json!({"prompt": chat(&["Q"]), "chosen": reply("A"), "rejected": reply("B")}),
        json!({"prompt": "Q", "chosen": reply("A"), "rejected": reply("B")}),
        json!({"chosen": chosen, "rejected": rejected}),
        json!({"chosen": chosen.to_string(), "rejected": rejected.to_string()}),
        json!({"prompt": "Q", "chosen": chosen, "rejected": rejected, "messages": chosen, "score_chosen": 8}),
        json!({"prompt": chat(&["Q"]), "chosen": chosen, "rejected": rejected}),
        json!({"conversations": [{"from": "human", "value": "Q"}], "chosen": gpt("A"), "rejected": gpt("B")}),
        json!({"system": "", "Question": "Q", "Chosen": "A", "Rejected": "B"}),
        json!({"input": "Q", "chosen": "A", "rejected": "B"}),
    ] {
        assert_eq!(bench.records(std::slice::from_ref(&record)).fingerprint(), expected.fingerprint(), "{record}");
    }
    let table = "\u{feff}ask;good;bad\r\nQ;A;B\r\n";
    let named = Bench::terse().columns("prompt=ask,chosen=good,rejected=bad");
    assert_eq!(named.open("a.csv", table).unwrap().fingerprint(), expected.fingerprint());
    let truths = json!({"prompt": "Q", "chosen": "True", "rejected": "False"});
    assert_eq!(bench.marked(truths), [taught("Q", "True"), taught("Q", "False")]);
}

#[test]
fn only_the_answer_is_judged() {
    let bench = Bench::terse();
    let after = |answer| format!("user:q;assistant:a<|im_end|>{}", taught("Q", answer));
    for record in [
        json!({"chosen": chat(&["q", "a", "Q", "A"]), "rejected": chat(&["q", "a", "Q", "B"])}),
        json!({"history": [["q", "a"]], "prompt": "Q", "chosen": "A", "rejected": "B"}),
    ] {
        assert_eq!(bench.marked(record), [after("A"), after("B")]);
    }
    let labelled = [("A", true), ("B", false)]
        .map(|(text, label)| json!({"messages": chat(&["q", "a", "Q", text]), "label": label}));
    assert_eq!(marked(&bench.records(&labelled)), [after("A"), after("B")]);
    let parting = json!({"chosen": chat(&["Q", "A", "q", "a"]), "rejected": chat(&["Q", "B"])});
    assert_eq!(bench.marked(parting), [taught("Q", "A") + &taught("q", "a"), taught("Q", "B")]);
}

#[test]
fn two_texts_are_cut_at_the_last_word_that_they_share_and_get_no_template() {
    let texts = |chosen: &str, rejected: &str| Bench::terse().marked(json!({"chosen": chosen, "rejected": rejected}));
    assert_eq!(texts("It is blue", "It is black"), ["It is[ blue<|im_end|>]", "It is[ black<|im_end|>]"]);
    // The two last letters have the same first bytes.
    assert_eq!(texts("空は青", "空は静"), ["空は[青<|im_end|>]", "空は[静<|im_end|>]"]);
}

#[test]
fn a_pair_that_says_nothing_is_dropped_whole_and_counted() {
    let bench = Bench::terse();
    for (record, reason) in [
        (json!({"prompt": "Q", "chosen": "A", "rejected": "A"}), "are the same"),
        (json!({"prompt": "Q", "chosen": "A", "rejected": " "}), "empty reply"),
        (json!({"prompt": "Q", "chosen": reply("A"), "rejected": reply("")}), "empty reply"),
        (json!({"prompt": "", "chosen": "I do", "rejected": "I do not"}), "no prompt"),
        (json!({"chosen": "A", "rejected": "B"}), "no prompt"),
        (json!({"prompt": "Q", "chosen": "A", "rejected": "B", "skip": true}), "not to be learnt"),
    ] {
        let dataset = bench.records(&[record.clone(), pair()]);
        assert_eq!(marked(&dataset).len(), 2, "{record}");
        assert!(dataset.profile().left_out[0].contains(reason), "{record}");
    }
    let long = json!({"prompt": "Q ".repeat(40), "chosen": "A", "rejected": "B"});
    let feed = Feed::new(&bench.records(&[long, pair(), pair()]), Layout { seq: 60, pack: true, ..IN_ORDER }).unwrap();
    assert_eq!((feed.sequences(), feed.summary().dropped), (2, 1));
}

#[test]
fn a_label_of_false_makes_the_data_ktos_unless_it_is_only_a_filter() {
    let labelled = |answer: &str, label: Value| json!({"prompt": "Q", "completion": answer, "label": label});
    let (bench, good) = (Bench::terse(), labelled("A", json!(true)));
    for no in [json!(false), json!("FALSE")] {
        let dataset = bench.records(&[good.clone(), labelled("B", no)]);
        let signs: Vec<_> = epoch(&dataset, IN_ORDER).into_iter().flat_map(|record| record.weights).collect();
        assert_eq!((dataset.objective(), signs), (Objective::Kto, vec![1.0, -1.0]));
    }
    assert_eq!(bench.records(std::slice::from_ref(&good)).objective(), Objective::Sft);
    let records = [good, labelled("B", json!(false))];
    let swapped = [labelled("A", json!(false)), labelled("B", json!(true))];
    assert_ne!(bench.records(&records).fingerprint(), bench.records(&swapped).fingerprint());
    let filtered = Bench::terse().columns("keep=label").records(&records);
    assert_eq!((marked(&filtered), filtered.objective()), (vec![taught("Q", "A")], Objective::Sft));
}

#[test]
fn a_label_of_0_may_be_a_class_so_the_user_must_say_what_it_is() {
    let table = "prompt,completion,label\nQ,positive,1\nR,negative,0\n";
    assert_refused(Bench::terse().open("a.csv", table), &["may be a class", "ignore=label"]);
    let tokenised = [json!({"input_ids": [1, 2], "label": 0})];
    assert_refused(Bench::terse().open("a.jsonl", lines(&tokenised)), &["may be a class"]);
    assert_refused(Bench::terse().open("a.csv", "question,answer,label\nQ,A,no\n"), &["may be a class"]);
    let read = |columns| Bench::terse().columns(columns).open("a.csv", table).unwrap();
    assert_eq!(marked(&read("ignore=label")), [taught("Q", "positive"), taught("R", "negative")]);
    assert_eq!(read("label=label").objective(), Objective::Kto);
}

#[test]
fn a_chosen_conversation_that_repeats_its_prompt_is_learnt_with_it_once() {
    let record = json!({"prompt": "Q", "chosen": chat(&["Q", "A"]), "rejected": chat(&["Q", "B"])});
    assert_eq!(Bench::terse().columns("completion=chosen").marked(record), [taught("Q", "A")]);
}

#[test]
fn data_of_two_kinds_is_refused_at_the_record_that_does_not_fit() {
    let plain = json!({"prompt": "Q", "completion": "A"});
    let bad = json!({"prompt": "Q", "completion": "A", "label": false});
    for (records, words) in [
        (vec![plain.clone(), pair()], ["line 1", "two runs"]),
        (vec![bad.clone(), plain], ["line 2", "keep=label"]),
        (vec![bad.clone(), pair()], ["line 2", "completion=chosen"]),
        (vec![bad], ["KTO needs both", "label of true"]),
        (vec![json!({"prompt": "Q", "chosen": "A"})], ["half of a pair", "completion=chosen"]),
        (vec![json!({"chosen": chat(&["Q", "A"]), "rejected": chat(&["q", "B"])})], ["line 1", "the same prompt"]),
        (
            vec![json!({"prompt": "Q", "chosen": "A", "rejected": "B", "image": "a.png"})],
            ["would be lost", "ignore=image"],
        ),
    ] {
        assert_refused(Bench::terse().open("a.jsonl", lines(&records)), &words);
    }
}
