//! The flags of `soliton train`.

use std::path::PathBuf;

use clap::{Arg, ValueEnum};
use soliton::{Quant, internal};
use soliton_train::data::Column;
use soliton_train::{Choices, Fault, Limits, Memory, ProcessGroup, Request, Schedule};

use crate::flags::{DeviceFlags, Switch, positive, size};

#[derive(Clone, Copy, ValueEnum)]
enum ScheduleFlag {
    Cosine,
    Constant,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Export {
    Last,
    Best,
}

// A later flag wins, so that a command which does not fit can be mended by adding to it. Lists add up.
#[derive(clap::Args)]
#[command(args_override_self = true, args = refused())]
pub struct Args {
    /// A hub id, a folder or a GGUF file to tune; or a bare config, to start from scratch
    pub model: PathBuf,
    #[command(flatten)]
    data: DataFlags,
    /// A new folder, or that of a run to resume
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Show the settings and what would be learnt from, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Show replies to this prompt while training, even when piped [default: one from the data]
    #[arg(long, value_name = "TEXT")]
    sample: Option<String>,

    /// With a bare config, the model whose tokenizer and chat template to use
    #[arg(long, value_name = "MODEL", help_heading = "Model")]
    pub tokenizer: Option<PathBuf>,
    /// A PEFT LoRA adapter of MODEL to train further, in place of a new one
    #[arg(long, value_name = "DIR", help_heading = "Model")]
    adapter: Option<PathBuf>,
    /// The adapter's rank; 0 trains all weights [default: 16, or 0 from scratch]
    #[arg(long, value_name = "RANK", value_parser = clap::value_parser!(u16).range(..=4096), help_heading = "Model")]
    lora: Option<u16>,
    /// The adapter's term is scaled by this over the rank [default: twice the rank]
    #[arg(long, value_name = "F", value_parser = above_zero, help_heading = "Model")]
    lora_alpha: Option<f64>,
    /// Modules to adapt, such as q_proj,v_proj or all-linear,experts [default: all-linear]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Model")]
    lora_targets: Vec<String>,
    /// Quantise the frozen weights under an adapter: q8_0, q4_0 or q4_k_m
    #[arg(long, help_heading = "Model")]
    quant: Option<Quant>,
    /// A reasoning model's thinking [default: the template's]
    #[arg(long, help_heading = "Model")]
    think: Option<Switch>,
    /// A Jinja file to use, and to export, in place of the checkpoint's chat template
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    pub chat_template: Option<PathBuf>,

    #[command(flatten)]
    steps: StepFlags,
    #[command(flatten)]
    preferences: PreferenceFlags,
    #[command(flatten)]
    saving: SaveFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub memory: MemoryFlags,
}

#[derive(clap::Args)]
pub struct DataFlags {
    /// JSON, CSV, XLSX, Parquet, text or flat tokens, or a folder of them; repeat it to add more
    #[arg(long, value_name = "PATH", required = true)]
    data: Vec<PathBuf>,
    /// What the data's fields are, such as prompt=ticket,completion=team [default: known by their names]
    #[arg(long, value_name = "ROLE=NAME", value_delimiter = ',')]
    columns: Vec<Column>,
    /// A system message for the records that have none
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
}

impl DataFlags {
    pub fn request(&self) -> Request {
        let Self { data, columns, system } = self;
        Request { data: data.clone(), columns: columns.clone(), system: system.clone(), ..Request::default() }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Preferences")]
pub struct PreferenceFlags {
    /// For DPO and KTO: the higher, the nearer the model stays to its reference [default: 0.1]
    #[arg(long, value_name = "F", value_parser = above_zero)]
    pub beta: Option<f64>,
    /// For KTO: what an undesirable answer weighs, beside a desirable one [default: 1]
    #[arg(long, value_name = "F", value_parser = above_zero)]
    pub undesirable_weight: Option<f64>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Steps")]
struct StepFlags {
    /// Updates in all; more than a finished run has makes it longer
    #[arg(long, value_name = "N", value_parser = positive, conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Passes over the data [default: 3, or 1 if it is large]
    #[arg(long, value_name = "F", value_parser = above_zero)]
    epochs: Option<f64>,
    /// Sequences in a batch, or records of preferences, over all ranks
    #[arg(long, value_name = "N", value_parser = count)]
    batch: Option<usize>,
    /// Batches in a step [default: 1]
    #[arg(long, value_name = "N", value_parser = count)]
    accumulate: Option<usize>,
    /// The most tokens in a sequence
    #[arg(long, value_name = "N", value_parser = count)]
    seq: Option<usize>,
    /// The peak learning rate
    #[arg(long, value_name = "F", value_parser = not_negative, allow_negative_numbers = true)]
    lr: Option<f64>,
    /// What the rate does after the warm-up [default: cosine]
    #[arg(long)]
    schedule: Option<ScheduleFlag>,
    /// Steps in which the rate rises to its peak [default: a twentieth of all]
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// AdamW's decay of matrices [default: 0, or 0.1 from scratch]
    #[arg(long, value_name = "F", value_parser = not_negative, allow_negative_numbers = true)]
    weight_decay: Option<f64>,
    /// The largest gradient norm; 0 is off [default: 1]
    #[arg(long, value_name = "F", value_parser = not_negative, allow_negative_numbers = true)]
    clip: Option<f64>,
    /// Decides the order of the data and the initial weights [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Give each sample a sequence of its own
    #[arg(long)]
    no_pack: bool,
    /// Keep the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// Held-out data, read as --data is
    #[arg(long, value_name = "PATH", conflicts_with = "eval_split")]
    eval_data: Vec<PathBuf>,
    /// Hold out this fraction of --data
    #[arg(long, value_name = "F", value_parser = share)]
    eval_split: Option<f64>,
    /// Steps between held-out losses [default: a tenth of all, and at least 10]
    #[arg(long, value_name = "N", value_parser = positive)]
    eval_every: Option<usize>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Checkpoints and restarts")]
struct SaveFlags {
    /// Steps between checkpoints [default: about two minutes' worth]
    #[arg(long, value_name = "N", value_parser = positive)]
    save_every: Option<usize>,
    /// Which weights go in model/ and adapter/: the last, or the best on held-out data [default: what they hold, or last]
    #[arg(long)]
    export: Option<Export>,
    /// Write no checkpoint and no model, for benchmarks
    #[arg(long, conflicts_with_all = ["save_every", "export", "restart_every", "compile_budget", "memory_budget"])]
    no_save: bool,
    /// Save and restart the process every N steps
    #[arg(long, value_name = "N", value_parser = positive)]
    restart_every: Option<usize>,
    /// Restart before a process would compile more kernels than this
    #[arg(long, value_name = "N")]
    compile_budget: Option<u64>,
    /// Restart before the process would hold more of the host's memory than this, such as 12GB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_budget: Option<u64>,
    /// Fail from each process's Nth step on, to test recovery: lost, nan, overflow, hang, leak or compile
    #[arg(long, value_name = "KIND@N")]
    fault: Option<Fault>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Memory")]
pub struct MemoryFlags {
    /// The most GPU memory to use, such as 12GB [default: nearly all that is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub gpu_memory: Option<u64>,
    /// The most tokens on the device at once; at least --seq [default: what fits]
    #[arg(long, value_name = "N", value_parser = count)]
    micro_rows: Option<usize>,
    /// The most tokens whose logits exist at once [default: what fits]
    #[arg(long, value_name = "N", value_parser = count)]
    loss_rows: Option<usize>,
    /// Compute each layer's activations twice instead of keeping them [default: if memory is short]
    #[arg(long)]
    recompute: Option<Switch>,
}

impl Args {
    pub fn request(&self, gpu: bool, group: ProcessGroup) -> Request {
        let (steps, saving, memory) = (&self.steps, &self.saving, &self.memory);
        let (wide, on) = (|count: Option<usize>| count.map(|count| count as u64), |switch| switch == Switch::On);
        let choices = Choices {
            steps: wide(steps.steps),
            epochs: steps.epochs,
            batch: steps.batch,
            accumulate: steps.accumulate,
            seq: steps.seq,
            lr: steps.lr,
            schedule: steps.schedule.map(|flag| match flag {
                ScheduleFlag::Cosine => Schedule::Cosine,
                ScheduleFlag::Constant => Schedule::Constant,
            }),
            warmup: steps.warmup,
            weight_decay: steps.weight_decay,
            clip: steps.clip,
            seed: steps.seed,
            lora: self.lora.map(usize::from),
            lora_alpha: self.lora_alpha,
            lora_targets: self.lora_targets.iter().map(|name| name.trim().into()).collect(),
            no_pack: steps.no_pack,
            no_shuffle: steps.no_shuffle,
            eval_split: steps.eval_split.filter(|&fraction| fraction > 0.0),
            eval_every: wide(steps.eval_every),
            quant: self.quant.map(internal::recipe),
            think: self.think.map(on),
            beta: self.preferences.beta,
            undesirable_weight: self.preferences.undesirable_weight,
        };
        let &MemoryFlags { gpu_memory, micro_rows, loss_rows, recompute } = memory;
        let &SaveFlags { save_every, restart_every, compile_budget, memory_budget, .. } = saving;
        Request {
            eval_data: steps.eval_data.clone(),
            adapter: self.adapter.clone(),
            out: self.out.clone().unwrap_or_default(),
            choices,
            group,
            memory: Memory { gpu, gpu_memory, micro_rows, loss_rows, recompute: recompute.map(on) },
            limits: Limits {
                save_every: wide(save_every),
                restart_every: wide(restart_every),
                compile_budget,
                memory_budget,
            },
            no_save: saving.no_save,
            export_best: saving.export.map(|export| export == Export::Best),
            sample: self.sample.clone(),
            fault: saving.fault,
            ..self.data.request()
        }
    }
}

/// Flags of other commands, each refused with what to do instead.
fn refused() -> impl Iterator<Item = Arg> {
    let split = "training does not use the split; a large model fits with --quant q4_k_m";
    let decoding = "it processes generation, and training has none";
    let reasons = [
        (&["context"][..], "training calls it --seq"),
        (&["chunk"], "training calls it --micro-rows"),
        (&["trace"], "training has no traces"),
        (&["host-weights", "helper", "helper-share", "helper-timeout", "wavefront"], split),
        (&["speculate", "draft"], decoding),
    ];
    reasons.into_iter().flat_map(|(names, reason)| {
        names.iter().map(move |&name| {
            Arg::new(name).long(name).hide(true).value_parser(move |_: &str| Err::<String, _>(reason))
        })
    })
}

/// Products of two of these cannot overflow.
pub fn count(text: &str) -> Result<usize, String> {
    const MOST: usize = 1 << 20;
    positive(text).ok().filter(|&count| count <= MOST).ok_or(format!("expected a whole number from 1 to {MOST}"))
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.0..=1e9).contains(value)).ok_or("expected a number from 0 to 1e9")
}

fn above_zero(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&value| value > 0.0).ok_or("expected a number above 0, up to 1e9")
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&value| value < 1.0).ok_or("expected a number between 0 and 1, such as 0.05")
}
