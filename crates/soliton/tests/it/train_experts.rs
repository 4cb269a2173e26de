//! `soliton train` on mixtures of experts.

use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use crate::train::{Bench, assert_has, assert_near};
use crate::*;

on_each_device!(
    kills_and_restarts_change_no_byte_of_a_mixture,
    the_routers_loss_does_not_depend_on_how_a_step_is_cut,
    an_adapter_on_quantised_experts_runs_as_it_was_trained,
);

/// A bench whose model asks for the router's loss, and that model's folder.
pub fn balanced(device: &str) -> (Bench, TempDir) {
    let (mut bench, model) = (Bench::new("granitemoe", device, 12), copy_of("granitemoe"));
    edit_json(&model.path().join("config.json"), "output_router_logits", true);
    edit_json(&model.path().join("config.json"), "router_aux_loss_coef", 1.0);
    bench.model = model.path().into();
    (bench, model)
}

fn kills_and_restarts_change_no_byte_of_a_mixture(device: &str) {
    for tuning in ["--lora 0 --lr 1e-3", "--lora 4 --lora-targets all-linear,experts"] {
        let ((bench, _model), flags) = (balanced(device), format!("{tuning} --steps 12 --save-every 2"));
        bench.train("calm", &flags);
        let compiles = bench.column("calm", "kernel_compiles");
        assert!(compiles.iter().all(|&count| count == compiles[0]));

        // Each process hangs in a save, so there is always a run to kill.
        for lines in [3, 5] {
            let mut command = bench.process("killed", &format!("{flags} --fault hang@4"));
            let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            let metrics = || fs::read_to_string(bench.path("killed/metrics.jsonl")).unwrap_or_default();
            while metrics().lines().count() < lines {
                assert!(child.try_wait().unwrap().is_none(), "the run ended before it was killed");
                sleep(Duration::from_millis(2));
            }
            child.kill().and_then(|()| child.wait()).unwrap();
        }
        assert!(bench.train("killed", &format!("{flags} --restart-every 3"))["restarts"].as_u64().unwrap() > 0);
        bench.assert_same_run("calm", "killed");
    }
}

fn the_routers_loss_does_not_depend_on_how_a_step_is_cut(device: &str) {
    let ((bench, model), flags) = (balanced(device), "--lora 0 --lr 1e-3 --steps 2 --no-pack");
    bench.train("whole", &format!("{flags} --batch 4"));
    bench.train("cut", &format!("{flags} --batch 2 --accumulate 2 --micro-rows 1 --recompute on"));
    let norms = bench.column("whole", "grad_norm");
    assert_near(&bench.column("cut", "grad_norm"), &norms, if device == "cpu" { 1e-4 } else { 2e-2 });

    // Without it the first loss is the same, the gradient is not, and so the run is another.
    edit_json(&model.path().join("config.json"), "output_router_logits", false);
    bench.train("plain", &format!("{flags} --batch 4"));
    assert_eq!(bench.column("plain", "loss")[0], bench.column("whole", "loss")[0]);
    assert_ne!(bench.column("plain", "grad_norm")[0], norms[0]);
    assert_has(&bench.failure("whole", &format!("{flags} --batch 4")), "model");
}

fn an_adapter_on_quantised_experts_runs_as_it_was_trained(device: &str) {
    let (bench, text) = (Bench::new("gpt_oss", device, 0), "and one and two ".repeat(4));
    fs::write(bench.path("text.txt"), text.repeat(8)).unwrap();
    let trained = bench.train(
        "out",
        "--data text.txt --eval-data text.txt --seq 64 --steps 12 --lr 5e-3 --lora 4 --lora-targets experts",
    );
    fs::write(bench.path("short.txt"), text).unwrap();
    let loss = |model: PathBuf, adapter: Option<PathBuf>| {
        let mut command = on(model, &format!("score --device {device}"));
        command
            .arg(bench.path("short.txt"))
            .args(adapter.iter().flat_map(|path| ["--adapter".as_ref(), path.as_os_str()]));
        json(&mut command)["perplexity"].as_f64().unwrap().ln()
    };
    let adapted = loss(bench.model.clone(), Some(bench.path("out/adapter")));
    assert_near(&[loss(bench.path("out/model"), None)], &[adapted], 2e-2);
    assert!(adapted < 0.8 * loss(bench.model.clone(), None), "{adapted}");

    // Another run goes on from where it was.
    let flags = "--data text.txt --eval-data text.txt --seq 64 --steps 1 --lr 0 --no-save --adapter out/adapter";
    assert_near(
        &[bench.train("more", flags)["eval_loss"].as_f64().unwrap()],
        &[trained["eval_loss"].as_f64().unwrap()],
        1e-5,
    );
}
