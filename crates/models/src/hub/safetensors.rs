//! The files of a transformers checkpoint on the hub.

use std::collections::BTreeSet;
use std::io::Read;

use safetensors::tensor::Metadata;

use super::cache::Repository;
use super::client::{Client, Listing};
use super::id::ModelId;
use super::ranges::Ranges;
use super::{download, encoder};
use crate::encoder::outline::{Outline, is_encoder, may_be_encoder};
use crate::family::{self, Config};
use crate::files::{
    CONFIG, GENERATION_CONFIG, MODULES, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG, SPECIAL_TOKENS, TEMPLATE, TEMPLATE_JSON,
    TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, WEIGHTS_INDEX,
};
use crate::settings::Settings;
use crate::{Error, Progress, Result, vision, weights};

const OPTIONAL: [&str; 5] = [GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, TEMPLATE_JSON];

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn is_listed(listing: &Listing) -> bool {
    listing.has(CONFIG) && (listing.has(WEIGHTS) || listing.has(WEIGHTS_INDEX))
}

/// Fetches all but the weights, and returns the names of their files.
pub fn fetch_small_files(
    client: &Client<'_>,
    repository: &Repository,
    listing: &Listing,
    id: &ModelId,
    progress: &mut dyn FnMut(Progress<'_>),
) -> Result<BTreeSet<String>> {
    let sharded = listing.has(WEIGHTS_INDEX) && !listing.has(WEIGHTS);
    let folder = repository.snapshot(&listing.commit);
    let require = |file: &str| {
        let problem =
            format!("{id} has no {file}; Soliton needs a transformers checkpoint with safetensors weights, or GGUF");
        if listing.has(file) { Ok(()) } else { Err(Error::Unsupported(problem)) }
    };
    let mut fetch = |file: &str| download::fetch(client, repository, &listing.commit, file, progress);

    // Every reason to refuse the model comes before the large files.
    require(CONFIG)?;
    fetch(CONFIG)?;
    let settings = Settings::read(&folder.join(CONFIG))?;
    if may_be_encoder(&settings, listing.has(MODULES)) {
        for file in encoder::OPTIONAL {
            if listing.has(file) { fetch(file)? } else { repository.mark_absent(&listing.commit, file)? }
        }
    }
    if vision::tower_family(&settings).is_some() {
        [PREPROCESSOR_CONFIG, PROCESSOR_CONFIG]
            .into_iter()
            .filter(|file| listing.has(file))
            .try_for_each(&mut fetch)?;
    }
    if is_encoder(&folder, &settings) {
        for file in encoder::module_files(&folder)? {
            require(&file).and_then(|()| fetch(&file))?;
        }
        Outline::read(&folder)?;
    } else {
        Config::from_settings(&family::text_model(settings)?)?;
    }
    require(if sharded { WEIGHTS_INDEX } else { WEIGHTS })?;
    require(TOKENIZER)?;
    for file in OPTIONAL {
        if listing.has(file) { fetch(file)? } else { repository.mark_absent(&listing.commit, file)? }
    }
    fetch(TOKENIZER)?;
    let shards = if sharded {
        fetch(WEIGHTS_INDEX)?;
        weights::file_names(&folder)?
    } else {
        [WEIGHTS.into()].into()
    };
    shards.iter().try_for_each(|shard| require(shard))?;
    Ok(shards)
}

pub fn header(client: &Client<'_>, commit: &str, file: &str) -> Result<Metadata> {
    let read = |mut source: Ranges<'_>| -> std::result::Result<Metadata, Box<dyn std::error::Error>> {
        let mut length = [0; 8];
        source.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES.min(source.length()) {
            return Err("it is not a safetensors file".into());
        }
        let mut json = vec![0; length as usize];
        source.read_exact(&mut json)?;
        Ok(serde_json::from_slice(&json)?)
    };
    read(Ranges::open(client, commit, file)?).map_err(|error| {
        client.failed(format!("the header of {file} cannot be read ({error}); try again, or use another checkpoint"))
    })
}
