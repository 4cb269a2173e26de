//! What `/set` changes. A setting has its flag's name, and is read by its flag's parser.

use std::error::Error;
use std::fmt;

use anyhow::{Result, anyhow, bail};
use clap::Parser;
use soliton::{Chat, GenerateOptions};

use crate::flags::{SamplingFlags, Switch, with};

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Flags {
    #[command(flatten)]
    sampling: SamplingFlags,
    #[arg(long)]
    max_tokens: Option<usize>,
    #[arg(long)]
    think: Option<Switch>,
}

/// Each setting's name, and its value if it has been given one.
type Values = Vec<(&'static str, Option<String>)>;

pub struct Settings {
    /// The options that `/set` does not change.
    fixed: GenerateOptions,
    flags: Flags,
}

impl Settings {
    pub fn new(
        fixed: GenerateOptions,
        sampling: SamplingFlags,
        max_tokens: Option<usize>,
        think: Option<Switch>,
    ) -> Self {
        Self { fixed, flags: Flags { sampling, max_tokens, think } }
    }

    pub fn options(&self) -> GenerateOptions {
        with(self.flags.sampling.apply(self.fixed.clone()), self.flags.max_tokens, GenerateOptions::max_tokens)
    }

    /// A conversation with no messages.
    pub fn opening(&self) -> Chat {
        with(Chat::new(), self.flags.think.map(|think| think == Switch::On), Chat::thinking)
    }

    /// Takes `NAME VALUE`, and says what it did.
    pub fn set(&mut self, change: &str) -> Result<String> {
        let words: Vec<_> = change.split([' ', '\t', '=']).filter(|word| !word.is_empty()).collect();
        let [name, value] = words[..] else { bail!("/set needs a name and a value, as in `/set temperature 0.7`") };
        let name = name.trim_start_matches('-').replace('_', "-");
        let mut values = self.values();
        let Some((_, slot)) = values.iter_mut().find(|(known, _)| *known == name) else {
            bail!("there is no setting named {name}; /set lists them");
        };
        *slot = (value != "default").then(|| value.into());
        let flags = values.iter().filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)));
        self.flags = Flags::try_parse_from(flags).map_err(|error| {
            // Only a list of choices fails with no cause, and `think` has the only one.
            let cause = error.source().map_or("expected on or off".into(), ToString::to_string);
            anyhow!("{name} cannot be {value}: {cause}")
        })?;
        Ok(format!("{name} is now {value}."))
    }

    fn values(&self) -> Values {
        let think = self.flags.think.map(|think| if think == Switch::On { "on" } else { "off" }.into());
        let own = [("max-tokens", self.flags.max_tokens.map(|count| count.to_string())), ("think", think)];
        self.flags.sampling.values().into_iter().chain(own).collect()
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |(name, value): (_, Option<String>)| format!("{name:<20}{}", value.as_deref().unwrap_or("default"));
        f.write_str(&self.values().into_iter().map(row).collect::<Vec<_>>().join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_flag_can_be_set_and_outlasts_a_change_to_another() {
        let mut settings = Settings { fixed: GenerateOptions::new(), flags: Flags::parse_from([""; 0]) };
        let command = Flags::command();
        let wanted = |name| if name == "think" { "off" } else { "1" };
        let names: Vec<_> = command.get_arguments().filter_map(clap::Arg::get_long).collect();
        for &name in &names {
            settings.set(&format!("{name} {}", wanted(name))).unwrap();
        }
        let expected: Vec<_> = names.iter().map(|&name| (name, Some(wanted(name).to_owned()))).collect();
        assert_eq!(settings.values(), expected);
    }
}
