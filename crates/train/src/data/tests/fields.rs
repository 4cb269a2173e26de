//! A field is used, or listed as unused, or stops the run.

use serde_json::{Value, json};
use soliton_models::message;

use super::{Bench, assert_refused, lines, marked, taught};

/// A question and its answer, and these fields too.
fn with(more: Value) -> Value {
    let mut record = json!({"prompt": "Q", "completion": "A"});
    record.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    record
}

#[test]
fn a_pair_is_known_by_its_usual_names_in_any_spelling() {
    let bench = Bench::terse();
    for (prompt, completion) in [
        ("Question", "ANSWER"),
        (" prompt ", "Completion:"),
        ("query", "response"),
        ("problem", "solution"),
        ("input", "output"),
        ("inputs", "targets"),
        ("Input Text", "target_text"),
        ("source", "target"),
        ("User", "Assistant"),
        ("article", "highlights"),
        ("Q", "A"),
    ] {
        assert_eq!(bench.marked(json!({completion: "b", prompt: "a"})), [taught("a", "b")], "{prompt}");
    }
    let turns = json!([{"Role": "User", "Content": "a"}, {"From": "gpt", "Value": "b"}]);
    let by_column = json!({"role": ["user", "assistant"], "content": ["a", "b"]});
    for messages in [turns, by_column] {
        assert_eq!(bench.marked(json!({"Messages": messages})), [taught("a", "b")]);
    }
    let cell = |role, text| json!([message(role, text)]).to_string();
    assert_eq!(
        bench.marked(json!({"prompt": cell("user", "a"), "completion": cell("assistant", "b")})),
        [taught("a", "b")]
    );
}

#[test]
fn inputs_system_prompts_history_and_reasoning_are_used() {
    let bench = Bench::terse();
    assert_eq!(bench.marked(with(json!({"context": ["c", "d"], "Input": "i"}))), [taught("Q\n\ni\n\nc\n\nd", "A")]);
    assert_eq!(bench.marked(with(json!({"System Prompt": "S"}))), [format!("system:S;{}", taught("Q", "A"))]);
    for history in [json!([["q", "a"]]), json!([message("user", "q"), message("assistant", "a")])] {
        assert_eq!(bench.marked(with(json!({"history": history}))), [taught("q", "a") + &taught("Q", "A")]);
    }
    assert!(
        Bench::chat("qwen3").marked(with(json!({"Reasoning": "R"})))[0]
            .ends_with("[<think>\nR\n</think>\n\nA<|im_end|>]")
    );
    assert_eq!(Bench::base().marked(with(json!({"input": "i"}))), ["Q\n\ni[A<|im_end|>]"]);
}

#[test]
fn a_field_that_would_be_lost_stops_the_run_until_it_is_ignored() {
    let chat = json!([message("system", "S"), message("user", "Q"), message("assistant", "A")]);
    for (record, name) in [
        (with(json!({"answer": "other"})), "answer"),
        (with(json!({"text": "a passage"})), "text"),
        (with(json!({"choices": ["x", "y"]})), "choices"),
        (with(json!({"image": "cat.png"})), "image"),
        (with(json!({"label": "spam"})), "label"),
        (with(json!({"weight": 0.5})), "weight"),
        (with(json!({"rejected": "B"})), "rejected"),
        (with(json!({"chat_template_kwargs": "{broken"})), "chat_template_kwargs"),
        (json!({"messages": chat, "context": "more"}), "context"),
        (json!({"messages": chat, "system": "another"}), "system"),
        (json!({"text": "T", "label": 1}), "label"),
        (json!({"text": "T", "prompt": "P"}), "prompt"),
    ] {
        let advice = format!("ignore={name}");
        assert_refused(Bench::terse().try_record(record.clone()), &["line 1", &advice]);
        assert_eq!(Bench::terse().columns(&advice).records(&[record]).profile().unused, [name]);
    }
    assert_refused(Bench::base().try_record(with(json!({"system": "S"}))), &["\"system\"", "--chat-template"]);
    let turns = json!([{"role": "user", "content": "Q", "context": "C"}, message("assistant", "A")]);
    assert_refused(Bench::terse().try_record(json!({"messages": turns})), &["message 1", "\"context\""]);
}

#[test]
fn other_fields_are_listed_once() {
    let turns = json!([{"role": "user", "content": "Q", "name": "Ann"}, message("assistant", "A")]);
    let records =
        [with(json!({"id": 1, "note": null})), with(json!({"id": 2})), json!({"messages": turns, "prompt": "Q"})];
    let dataset = Bench::terse().records(&records);
    assert_eq!(marked(&dataset), vec![taught("Q", "A"); 3]);
    assert_eq!(dataset.profile().unused, ["id", "messages.name", "prompt"]);
}

#[test]
fn an_answer_that_is_marked_as_bad_is_never_learnt() {
    let (bench, good) = (Bench::terse(), json!({"prompt": "q", "completion": "a", "label": true}));
    let chat = |reply: Value| json!({"messages": [message("user", "Q"), reply]});
    for bad in [
        with(json!({"keep": false})),
        with(json!({"Keep": "FALSE"})),
        with(json!({"keep": 0})),
        with(json!({"weight": 0.0})),
        with(json!({"is_correct": "no"})),
        with(json!({"use_for_training": false})),
        with(json!({"skip": true})),
        with(json!({"rejected": true})),
        json!({"prompt": [message("user", "Q")], "completion": [message("assistant", "A")], "keep": false}),
        json!({"messages": [message("user", "Q"), message("assistant", "A")], "keep": false}),
        json!({"input_ids": [5, 6], "keep": false}),
        chat(json!({"role": "assistant", "content": "A", "Weight": "0"})),
        chat(json!({"role": "assistant", "content": "A", "train": false})),
        chat(json!({"role": "assistant", "content": "A", "loss": false})),
    ] {
        let dataset = bench.records(&[good.clone(), bad.clone()]);
        assert_eq!(marked(&dataset), [taught("q", "a")], "{bad}");
        assert!(dataset.profile().left_out[0].starts_with("1 record marked as not to be learnt"), "{bad}");
    }
}

#[test]
fn a_blank_label_stops_the_run_where_it_could_mean_no() {
    for (blank, name) in [(json!({"keep": ""}), "keep"), (json!({"label": null}), "label")] {
        assert_refused(Bench::terse().try_record(with(blank)), &["is blank", &format!("ignore={name}")]);
    }
    for blank in [json!({"skip": ""}), json!({"weight": null})] {
        assert_eq!(Bench::terse().marked(with(blank)), [taught("Q", "A")]);
    }
}

#[test]
fn a_number_that_would_be_learnt_rounded_stops_the_run() {
    let call = json!({"function": {"name": "f", "arguments": "{\"id\": 15511210043330985984000000}"}});
    let turns = json!([message("user", "Q"), {"role": "assistant", "tool_calls": [call]}]);
    for record in [json!({"prompt": "Q", "completion": 1.5e25}), json!({"messages": turns})] {
        assert_refused(Bench::terse().try_record(record), &["too many digits"]);
    }
    let largest = json!({"prompt": "Q", "completion": u64::MAX});
    assert_eq!(Bench::terse().marked(largest), [taught("Q", "18446744073709551615")]);
}

#[test]
fn a_reply_of_no_weight_is_not_learnt_by_being_merged_with_another() {
    let bench = Bench::with_template(
        "{% for m in messages %}{% if loop.previtem and loop.previtem.role == m.role %}{{ raise_exception('twice') }}\
         {% endif %}{{ m.content }}<|im_end|>{% endfor %}",
    );
    let bad = json!({"role": "assistant", "content": "bad", "weight": 0});
    let messages =
        json!([message("user", "Q"), message("assistant", "A"), bad, message("user", "q"), message("assistant", "a")]);
    assert_eq!(bench.marked(json!({"messages": messages})), ["Q<|im_end|>A\n\nbad<|im_end|>q<|im_end|>[a<|im_end|>]"]);
}

#[test]
fn the_chosen_answers_of_pairs_can_be_learnt_alone() {
    let chat = |reply| json!([message("user", "Q"), message("assistant", reply)]);
    for (record, advice) in [
        (json!({"prompt": "Q", "chosen": "A", "rejected": "B"}), "completion=chosen"),
        (json!({"prompt": "Q", "chosen": chat("A"), "rejected": chat("B"), "messages": chat("B")}), "messages=chosen"),
    ] {
        assert_eq!(Bench::terse().columns(advice).marked(record), [taught("Q", "A")]);
    }
}

#[test]
fn empty_replies_are_only_context() {
    let messages =
        json!([message("user", "q"), message("assistant", " "), message("user", "Q"), message("assistant", "A")]);
    let records = [
        json!({"messages": messages}),
        with(json!({"completion": null})),
        with(json!({"completion": "", "text": "Q:"})),
        with(json!({"prompt": ""})),
    ];
    let dataset = Bench::terse().records(&records);
    assert_eq!(marked(&dataset), [format!("user:q;assistant: <|im_end|>{}", taught("Q", "A"))]);
    let left_out = dataset.profile().left_out;
    assert!(left_out[0].contains("of 3 records") && left_out[1].starts_with("1 record with no prompt"), "{left_out:?}");
}

#[test]
fn columns_name_the_roles_and_a_name_that_no_record_has_is_refused() {
    let record = json!({"Ticket": "T", "team": "billing", "plan": "P", "answer": "other", "ok": "yes"});
    assert_refused(Bench::terse().try_record(json!({"ticket": "T", "team": "x"})), &["[ticket, team]", "--columns"]);
    let dataset = Bench::terse()
        .columns("prompt=ticket,completion=Team,input=plan,label=ok")
        .records(std::slice::from_ref(&record));
    assert_eq!(
        (marked(&dataset), dataset.profile().unused),
        (vec![taught("T\n\nP", "billing")], vec!["answer".into()])
    );
    assert_refused(
        Bench::terse().columns("prompt=ticket,completion=teem").try_record(record),
        &["\"teem\"", "--columns"],
    );
    assert_eq!(Bench::terse().columns("completion=label").marked(json!({"text": "T", "label": 0})), [taught("T", "0")]);
    assert!("answer=team".parse::<crate::data::Column>().unwrap_err().contains("completion"));
}

#[test]
fn the_system_flag_is_for_records_that_have_no_system_message() {
    let (mut bench, mut base) = (Bench::terse(), Bench::base());
    (bench.options.system, base.options.system) = (Some("S".into()), Some("S".into()));
    let records = [with(json!({"system": ""})), with(json!({"system": "own"}))];
    assert_eq!(
        marked(&bench.records(&records)),
        ["S", "own"].map(|text| format!("system:{text};{}", taught("Q", "A")))
    );
    assert_refused(base.open("a.jsonl", lines(&records[..1])), &["--system", "--chat-template"]);
    assert_refused(bench.open("a.txt", "Some prose."), &["--system"]);
}
