//! `org/name@REVISION`, against a mock hub.

use std::fs;
use std::path::PathBuf;

use soliton_models::Result;

use crate::gguf_file::Gguf;
use crate::mock_hub::{Fault, ID, Mock};
use crate::support::{assert_refused, open};

fn resolve(mock: &Mock, suffix: &str) -> Result<PathBuf> {
    mock.hub.resolve(&format!("{ID}{suffix}"), &mut |_| {})
}

/// From now on the hub has only this revision.
fn offer(mock: &Mock, revision: usize, branch: &'static str) {
    let mut state = mock.state();
    (state.revision, state.branch) = (revision, Some(branch));
    state.files.insert("t-Q4_0.gguf".into(), Gguf::of("llama").set("general.name", branch).bytes());
}

#[test]
fn each_revision_is_its_own_model_and_opens_again_with_no_request() {
    for quant in ["", ":Q4_0"] {
        let mock = Mock::start("llama");
        let commit = format!("@{:040x}", 3);
        let mut found = Vec::new();
        // `main` comes between the others, so neither the first nor the last that was pulled can pass for it.
        for (revision, branch, suffix) in [(1, "refs%2Fpr%2F1", "@refs/pr/1"), (2, "main", ""), (3, "old", &commit)] {
            offer(&mock, revision, branch);
            let path = resolve(&mock, &format!("{suffix}{quant}")).unwrap();
            assert!(path.to_str().unwrap().contains(&format!("{revision:040x}")), "{suffix}{quant}: {path:?}");
            found.push((suffix, path));
        }
        mock.state().requests.clear();
        for (suffix, path) in &found {
            assert_eq!(resolve(&mock, &format!("{suffix}{quant}")).unwrap(), *path);
            assert_eq!(resolve(&mock, &format!("{quant}{suffix}")).unwrap(), *path);
        }
        assert!(mock.state().requests.is_empty());
        let reference = mock.hub.cache.join("models--org--tiny/refs/refs/pr/1");
        assert_eq!(fs::read_to_string(reference).unwrap(), format!("{:040x}", 1));
    }
}

#[test]
fn no_other_revision_stands_in_for_a_named_one() {
    let mock = Mock::start("llama");
    offer(&mock, 1, "main");
    for quant in ["", ":Q4_0"] {
        mock.state().fault = None;
        resolve(&mock, quant).unwrap();
        assert_refused(resolve(&mock, &format!("@v2{quant}")), &["has no revision v2"]);
        mock.state().fault = Some(Fault::Down);
        assert_refused(resolve(&mock, &format!("@v2{quant}")), &["cannot be reached"]);
    }
    for suffix in ["@", "@../main", "@a b", "@/a", ":Q4_0@"] {
        assert_refused(resolve(&mock, suffix), &["no valid revision"]);
    }
}

#[test]
fn removing_a_revision_leaves_the_others_whole() {
    let mock = Mock::start("llama");
    offer(&mock, 1, "main");
    let kept = ["", ":Q4_0"].map(|quant| resolve(&mock, quant).unwrap());
    offer(&mock, 2, "v2");
    let [folder, file] = ["@v2", "@v2:Q4_0"].map(|suffix| resolve(&mock, suffix).unwrap());
    let bytes = file.metadata().unwrap().len();
    assert_eq!(mock.hub.remove(&format!("{ID}@v2:Q4_0")).unwrap(), bytes);
    assert!(!file.exists() && open(&folder).is_ok());
    mock.hub.remove(&format!("{ID}@v2")).unwrap();
    assert!(!folder.exists() && kept.iter().all(|path| open(path).is_ok()));
    assert_refused(mock.hub.remove(&format!("{ID}@v2")), &["is not in"]);
    mock.hub.remove(&format!("{ID}@main")).unwrap();
    assert!(mock.hub.list().unwrap().is_empty());
}
