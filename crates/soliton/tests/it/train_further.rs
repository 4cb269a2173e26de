//! What follows a run: `soliton eval`, a longer run, and `train --adapter`.

use crate::train::{Bench, assert_has, assert_near};
use crate::*;

on_each_device!(eval_and_a_further_run_start_from_the_loss_that_a_run_ended_with);

fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap()
}

/// Qwen3.5's `q_proj` is saved with twice the rank, and the base model's adapter has rows for tokens.
fn eval_and_a_further_run_start_from_the_loss_that_a_run_ended_with(device: &str) {
    let (base, tolerance) = (crate::train_result::base_model("qwen3"), if device == "cpu" { 1e-5 } else { 5e-3 });
    for (model, quant) in [(fixture(HYBRID), ""), (base.path().into(), "--quant q8_0")] {
        let mut bench = Bench::new("llama", device, 6);
        bench.model = model;
        let flags = format!("--steps 3 --lr 1e-2 --eval-data chats.jsonl {quant}");
        let first = bench.train("first", &format!("{flags} --lora 4 --lora-alpha 6"));
        let (before, after) = (number(&first, "initial_eval_loss"), number(&first, "eval_loss"));
        assert!(after < 0.9 * before && bench.column("first", "initial_eval_loss") == [before], "{first}");

        let eval = |more: &str| number(&bench.eval(&format!("--data chats.jsonl {quant} {more}")), "loss");
        let second = bench.train("second", &format!("{flags} --adapter first/adapter"));
        let found = [eval(""), eval("--adapter first/adapter"), number(&second, "initial_eval_loss")];
        assert_near(&found, &[before, after, after], tolerance);
        assert!(number(&second, "eval_loss") < after, "{second}");
        assert_near(&[eval("--adapter second/adapter")], &[number(&second, "eval_loss")], tolerance);
        let config = |out: &str| read_json(&bench.path(out).join("adapter/adapter_config.json"));
        assert_eq!(config("first"), config("second"));
    }
}

/// `convert` merges these with no training code. Some have several ranks, and the last has factors on its head.
#[test]
fn eval_gives_pefts_adapters_the_loss_of_their_merged_models() {
    for (model, adapter) in [("qwen2", "qwen2"), (HYBRID, HYBRID), ("llama", "llama+tokens"), ("llama", "llama+head")] {
        let mut bench = Bench::new(model, "cpu", 4);
        let adapter = fixture("../adapters").join(adapter);
        let (plain, adapted) = (bench.eval("--data chats.jsonl"), format!("--adapter {}", adapter.display()));
        let found = number(&bench.eval(&format!("--data chats.jsonl {adapted}")), "loss");
        on(&bench.model, "convert").arg(bench.path("merged")).arg("--adapter").arg(&adapter).assert().success();
        if adapter.ends_with("llama+head") {
            assert_has(&bench.failure("run", &adapted), "merge it with `soliton convert --adapter`");
        }
        bench.model = bench.path("merged");
        let expected = number(&bench.eval("--data chats.jsonl"), "loss");
        assert!(
            (found - expected).abs() < 0.1 * (number(&plain, "loss") - expected).abs(),
            "{found} {expected} {plain}"
        );
    }
}

#[test]
fn an_adapter_goes_on_only_as_it_is_and_on_its_own_base() {
    let mut bench = Bench::new("llama", "cpu", 4);
    bench.train("first", "--steps 2");
    let flags = "--steps 4 --adapter first/adapter";
    bench.train("calm", flags);
    bench.train("restarted", &format!("{flags} --restart-every 2"));
    bench.assert_same_run("calm", "restarted");
    assert_has(&bench.failure("calm", "--steps 4 --adapter calm/adapter"), "--adapter differs");
    assert_has(&bench.failure("other", &format!("{flags} --lora 8")), "keeps its rank");
    assert_has(&bench.failure("other", &format!("{flags} --lora 0")), "leave one of them out");
    bench.model = bench.path("first/model");
    assert_has(&bench.failure("other", flags), "give the model that the adapter was trained on");
}

#[test]
fn a_finished_run_made_longer_is_the_longer_run_if_its_rate_is_constant() {
    let (bench, flags) = (Bench::new("llama", "cpu", 6), "--schedule constant --eval-split 0.3 --eval-every 3");
    bench.train("long", &format!("{flags} --steps 9"));
    for steps in [3, 6, 9, 9] {
        assert_eq!(bench.train("run", &format!("{flags} --steps {steps}"))["exported"], steps);
    }
    bench.assert_same_run("long", "run");
    assert_has(&bench.failure("run", &format!("{flags} --steps 6")), "it has --steps 9");
}

#[test]
fn a_longer_run_follows_the_longer_cosine_through_any_failure() {
    let bench = Bench::new("llama", "cpu", 4);
    // The best step is an early one, and must not be taken for the one to export.
    fs::write(bench.path("other.txt"), "XYZ#QJ%KVW&").unwrap();
    let flags = |steps: u32| format!("--lr 3e-2 --eval-data other.txt --save-every 1 --steps {steps}");
    bench.train("calm", &flags(2));
    assert_eq!(bench.train("calm", &flags(4))["exported"], 4);
    assert_near(&bench.column("calm", "lr"), &[3e-2, 1.5e-2, 1.5e-2, 4.3934e-3], 1e-4);

    bench.train("run", &flags(2));
    let short = bench.files("run/model");
    for fault in ["nan@1", "nan@2"] {
        bench.failure("run", &format!("{} --fault {fault}", flags(4)));
        assert!(bench.files("run/model") == short);
    }
    assert_has(&bench.failure("run", &flags(6)), "longer only once it has finished");
    bench.train("run", &flags(4));
    bench.assert_same_run("calm", "run");

    // The step that the run once ended with is also the best, and stays chosen.
    for export in ["--export best", ""] {
        assert_eq!(bench.train("run", &format!("{} {export}", flags(4)))["exported"], 2);
    }
    bench.train("run", &format!("{} --export last", flags(4)));

    // With no checkpoint it cannot grow, but every step can be run again.
    ["run/checkpoints", "run/model"].into_iter().try_for_each(|name| fs::remove_dir_all(bench.path(name))).unwrap();
    assert_has(&bench.failure("run", &flags(6)), "and has its last checkpoint");
    bench.train("run", &flags(4));
    bench.assert_same_run("calm", "run");
}

#[test]
fn a_longer_run_that_lost_its_last_checkpoint_neither_shrinks_nor_stays_without_it() {
    let bench = Bench::new("llama", "cpu", 4);
    fs::write(bench.path("other.txt"), "XYZ#QJ%KVW&").unwrap();
    let flags = |steps: u32| format!("--lr 3e-2 --eval-data other.txt --steps {steps}");
    let lose_last = || {
        let all = fs::read_dir(bench.path("run/checkpoints")).unwrap().map(|entry| entry.unwrap().path());
        let last = all.max().unwrap();
        fs::remove_file(&last).unwrap();
        last
    };
    bench.train("run", &flags(2));
    bench.train("run", &flags(4));
    assert_eq!(bench.train("run", &format!("{} --export best", flags(4)))["exported"], 2);
    let last = lose_last();
    bench.train("run", &flags(4));
    assert!(last.is_file());

    bench.train("run", &format!("{} --export last", flags(4)));
    let result = bench.files("run/model");
    lose_last();
    assert_has(&bench.failure("run", &flags(2)), "it has --steps 4");
    assert!(bench.files("run/model") == result);
}
