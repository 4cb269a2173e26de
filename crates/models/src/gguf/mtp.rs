//! Finding a GGUF model's MTP layer: in its own file, or in an `mtp-*` file that was published with it.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use soliton_graph::TensorSource;

use super::header::Header;
use super::outline::mtp_places;
use super::read::map_parts;
use super::weights::Weights;
use crate::family::Config;
use crate::mapped::Region;
use crate::{Error, Result, mtp};

/// The folder that may hold such files.
const FOLDER: &str = "MTP";

/// A guess is checked, so small formats come first.
const FORMATS: [&str; 4] = ["q4", "q5", "q6", "q8"];

pub enum Layer {
    Own(Result<Arc<Weights>>),
    /// The path is the model's.
    Elsewhere(PathBuf),
}

impl Layer {
    pub(super) fn of(path: &Path, files: &[Region], headers: &[Header], config: &Config) -> Self {
        match config.add_mtp.map(|_| weights(files.to_vec(), headers, config)) {
            None | Some(Err(Error::NotFound(_))) => Self::Elsewhere(path.into()),
            Some(own) => Self::Own(own),
        }
    }

    pub fn open(&self, config: &Config) -> Result<Arc<dyn TensorSource>> {
        let model = match self {
            Self::Own(own) => return Ok(own.clone()?),
            Self::Elsewhere(model) => model,
        };
        let none = |more: String| Error::NotFound(format!("{}, and {more}", mtp::absent(model)));
        let (name, nearby) = (model.to_string_lossy(), nearby(model));
        let file = choose(&name, nearby.iter().map(String::as_str));
        let (files, headers) = map_parts(file.ok_or_else(|| none("no mtp-* file is beside it".into()))?.as_ref())?;
        // A folder may hold several models, with the layer of only one.
        Ok(weights(files, &headers, config).map_err(|error| none(format!("the nearest does not fit it ({error})")))?)
    }
}

fn weights(files: Vec<Region>, headers: &[Header], config: &Config) -> Result<Arc<Weights>> {
    Ok(Arc::new(Weights { files, places: mtp_places(headers, config)?, head_dim: config.full.heads.dim }))
}

/// Whether the model's family has such a layer, and its own file does not.
#[cfg(feature = "hub")]
pub fn is_lacking(model: &Path) -> Result<bool> {
    let (files, headers) = map_parts(model)?;
    let config = super::outline::Outline::of(&headers)?.config;
    Ok(config.add_mtp.is_some() && matches!(Layer::of(model, &files, &headers, &config), Layer::Elsewhere(_)))
}

/// The files in a model's folder. One that is named for its quantisation has the repository's root above it.
pub fn nearby(model: &Path) -> Vec<String> {
    let own = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    let name = |path: &Path| path.file_name().map(|name| name.to_string_lossy().to_lowercase());
    let is_quants = name(own).zip(name(model)).is_some_and(|(folder, file)| file.contains(&format!("-{folder}")));
    let roots = [own].into_iter().chain(own.parent().filter(|_| is_quants));
    let folders = roots.flat_map(|root| [root.into(), root.join(FOLDER), root.join(FOLDER.to_lowercase())]);
    let entries = folders.filter_map(|folder: PathBuf| fs::read_dir(folder).ok()).flatten().flatten();
    entries.filter_map(|entry| entry.path().into_os_string().into_string().ok()).collect()
}

/// A file's name in lower case, less any `mtp-`, if it is such a layer's.
pub fn layer_name(path: &str) -> Option<String> {
    let path = path.to_lowercase();
    let mut steps = path.rsplit('/');
    let name = steps.next().filter(|name| name.ends_with(".gguf"))?;
    let marked = name.strip_prefix("mtp").and_then(|rest| rest.strip_prefix(['-', '_', '.']));
    marked.or(steps.next().filter(|folder| folder.eq_ignore_ascii_case(FOLDER)).map(|_| name)).map(String::from)
}

/// The one of `files` whose name has the most in common with the model's.
pub fn choose<'a>(model: &str, files: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let own = model.rsplit('/').next().unwrap_or(model).to_lowercase();
    let rank = |file: &'a str| {
        let name = layer_name(file).filter(|_| !file.ends_with(model))?;
        let common = name.bytes().zip(own.bytes()).take_while(|(a, b)| a == b).count();
        let format = FORMATS.iter().position(|format| name.contains(format)).unwrap_or(FORMATS.len());
        Some((Reverse(common), format, file))
    };
    files.into_iter().filter_map(rank).min().map(|(_, _, file)| file)
}
