//! The examples at the end of each command's help.

/// The top-level help shows the first example of each of these.
const HEADLINE: [&str; 3] = ["run", "serve", "train"];

const EXAMPLES: &[&str] = &[
    r#"run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?""#,
    "run HuggingFaceTB/SmolLM2-135M-Instruct",
    r#"run model.gguf "Once upon a time" --raw --max-tokens 50 --seed 1"#,
    r#"run HuggingFaceTB/SmolLM2-135M-Instruct "Name a city, in JSON" --schema city.json"#,
    "serve HuggingFaceTB/SmolLM2-135M-Instruct",
    "serve ./my-checkpoint --port 8080 --quant q8_0 --idle-unload 10m",
    "serve sentence-transformers/all-MiniLM-L6-v2",
    "serve",
    "serve --model chat=Qwen/Qwen3-8B-GGUF --model embed=sentence-transformers/all-MiniLM-L6-v2",
    "ps",
    "ps --port 8080 --json",
    "embed sentence-transformers/all-MiniLM-L6-v2 texts.txt",
    r#"embed cross-encoder/ms-marco-MiniLM-L6-v2 texts.txt --query "Why is the sky blue?""#,
    "score HuggingFaceTB/SmolLM2-135M-Instruct book.txt --context 1024",
    "show Qwen/Qwen3-8B-GGUF",
    "show Qwen/Qwen3-8B --context 32768 --gpu-memory 12GB",
    "plan HuggingFaceTB/SmolLM2-135M-Instruct --batch 8",
    "plan config.json --quant q4_k_m --gpu-memory 8GB",
    "bench HuggingFaceTB/SmolLM2-135M-Instruct",
    "bench config.json --batch 8 --prompt 1024 --json",
    "train HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out tuned",
    "train HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --dry-run",
    "train HuggingFaceTB/SmolLM2-135M-Instruct --adapter tuned/adapter --data pairs.jsonl --out preferred",
    "train config.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --data book.txt --out fresh",
    "eval HuggingFaceTB/SmolLM2-135M-Instruct --data test.jsonl",
    "eval HuggingFaceTB/SmolLM2-135M-Instruct --data test.jsonl --adapter tuned/adapter",
    "convert HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quant q8_0",
    "convert smol.gguf ./my-checkpoint",
    "pull HuggingFaceTB/SmolLM2-135M-Instruct",
    "list",
    "rm HuggingFaceTB/SmolLM2-135M-Instruct",
    "doctor",
    "doctor --self-test --only heads/",
    "completions bash > ~/.local/share/bash-completion/completions/soliton",
    "completions zsh > ~/.zfunc/_soliton",
    "completions fish > ~/.config/fish/completions/soliton.fish",
];

fn of(name: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.iter().copied().filter(move |example| example.split(' ').next() == Some(name))
}

fn section(examples: impl Iterator<Item = &'static str>) -> String {
    examples.fold("Examples:".to_owned(), |text, example| text + "\n  soliton " + example)
}

pub fn add(cli: clap::Command) -> clap::Command {
    cli.after_help(section(HEADLINE.into_iter().filter_map(|name| of(name).next()))).mut_subcommands(|command| {
        let examples = section(of(command.get_name()));
        command.after_help(examples)
    })
}

#[cfg(all(test, feature = "hub"))]
mod tests {
    use clap::Parser;

    #[test]
    fn every_example_is_a_valid_command() {
        for example in super::EXAMPLES {
            let words = shlex::split(&format!("soliton {example}")).unwrap();
            if let Err(error) = crate::Cli::try_parse_from(words.iter().take_while(|word| *word != ">")) {
                panic!("{example}: {error}");
            }
        }
    }
}
