//! The further files that an encoder needs from the hub.

use std::path::Path;

use crate::Result;
use crate::encoder::modules;
use crate::encoder::outline::is_encoder;
use crate::files::{CONFIG, MODULES, MODULES_CONFIG, TRANSFORMER_CONFIG, WEIGHTS};
use crate::settings::Settings;

/// A checkpoint may lack any of these, but its results depend on whether it does.
pub const OPTIONAL: [&str; 3] = [MODULES, MODULES_CONFIG, TRANSFORMER_CONFIG];

/// The files of the modules that the snapshot lists.
pub fn module_files(snapshot: &Path) -> Result<Vec<String>> {
    let files = |module: modules::Listed| {
        let names: &[&str] = match module.kind() {
            "Pooling" => &[CONFIG],
            "Dense" => &[CONFIG, WEIGHTS],
            _ => &[],
        };
        names.iter().map(move |name| format!("{}/{name}", module.path))
    };
    Ok(modules::listed(snapshot)?.into_iter().flat_map(files).collect())
}

/// Whether the snapshot is an encoder's, and lacks some of those files. Clients that know only transformers leave
/// them out. A file `is_settled` if it is there, or is known not to exist.
pub fn lacks_files(snapshot: &Path, is_settled: impl Fn(&str) -> bool) -> bool {
    let has = |file: &str| snapshot.join(file).is_file();
    let has_modules = || module_files(snapshot).is_ok_and(|files| files.iter().all(|file| has(file)));
    Settings::read(&snapshot.join(CONFIG)).is_ok_and(|settings| is_encoder(snapshot, &settings))
        && !(OPTIONAL.into_iter().all(is_settled) && has_modules())
}
