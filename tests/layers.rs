//! The modules import only from the modules that come after them in the table of docs/architecture.md.

use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().filter(|end| *end == "rs").map(|_| path.to_owned())),
    }
}

#[test]
fn no_module_imports_from_one_above_it() {
    let table = include_str!("../docs/architecture.md").lines().filter(|line| line.starts_with("| `"));
    let order =
        Vec::from_iter(table.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)));
    let rank = |module: &str| order.iter().position(|known| *known == module);
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for path in sources(&root).iter().filter(|path| !path.ends_with("tests.rs")) {
        let module = path
            .strip_prefix(&root)
            .unwrap()
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs");
        if ["lib", "main", "fuzzing", "testing"].contains(&module) {
            continue;
        }
        let (own, text) = (rank(module).expect(module), std::fs::read_to_string(path).unwrap());
        let code = text
            .lines()
            .take_while(|line| *line != "mod tests {")
            .filter(|line| !line.trim().starts_with("//"));
        for used in code.flat_map(|line| line.split("crate::").skip(1)) {
            let used = used.split(|c: char| !c.is_ascii_lowercase()).next().unwrap();
            assert!(rank(used).is_none_or(|theirs| theirs >= own), "{} uses {used}", path.display());
        }
    }
}
