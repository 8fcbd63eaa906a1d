//! The compiler keeps the crates in their order. This keeps the modules of each crate from importing each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().filter(|end| *end == "rs").map(|_| path.to_owned())),
    }
}

/// For each module directly below a crate's root, the names that it uses from that root.
fn imports(root: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for path in sources(root).iter().filter(|path| !path.ends_with("tests.rs")) {
        let inner = path.strip_prefix(root).unwrap();
        let module = inner.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        let text = std::fs::read_to_string(path).unwrap();
        let code = text
            .lines()
            .take_while(|line| *line != "mod tests {")
            .filter(|line| !line.trim().starts_with("//"));
        let mut code = Vec::from_iter(code).concat();
        if inner.iter().count() - usize::from(inner.ends_with("mod.rs")) == 1 {
            code = code.replace("super::", "crate::");
        }
        for rest in code.split("crate::").skip(1) {
            let paths = rest
                .strip_prefix('{')
                .map_or(vec![rest], |list| list.split(';').next().unwrap().split(',').collect());
            let first = |path: &str| {
                path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap().to_owned()
            };
            imports
                .entry(module.to_owned())
                .or_default()
                .extend(paths.into_iter().map(first).filter(|used| used != module));
        }
    }
    imports
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    for folder in [".", "crates/core", "crates/policy", "crates/proxy", "crates/runtime"] {
        let mut left = imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).join("src"));
        assert!(left.len() > 3, "{folder}");
        while let Some(lowest) =
            left.keys().find(|module| left[*module].iter().all(|used| !left.contains_key(used)))
        {
            left.remove(&lowest.clone());
        }
        assert!(left.is_empty(), "in {folder}: {left:#?}");
    }
}
