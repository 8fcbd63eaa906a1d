//! Takes work out of every start: resolves the built-in profiles, and links the `qharden` binary statically.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// What Rust's standard library asks the linker for, and the static archives that stand in for each.
const STAND_INS: [(&str, &str); 3] =
    [("libm.so", "libm.a"), ("libc.so", "libc.a libgcc.a libgcc_eh.a"), ("libgcc_s.so", "libgcc_eh.a")];

fn located(name: &str) -> Option<PathBuf> {
    let output = Command::new("cc").arg(format!("-print-file-name={name}")).output().ok()?;
    Some(PathBuf::from(String::from_utf8(output.stdout).ok()?.trim())).filter(|path| path.is_absolute())
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    // The numbers in a rule are those of the machine that has resolved it.
    let resolved =
        (env::var("HOST") == env::var("TARGET")).then(qharden_policy::profile::resolved::write_all);
    fs::write(folder.join("profiles"), resolved.unwrap_or_default()).expect("OUT_DIR is writable");
    link_statically(&folder);
}

/// Where the C library allows it. `-C target-feature=+crt-static` would do the same, but cargo cannot set it for one binary.
fn link_statically(folder: &Path) {
    let is = |key: &str, value: &str| env::var(key).is_ok_and(|found| found == value);
    let is_native = env::var("HOST") == env::var("TARGET") && env::var_os("RUSTC_LINKER").is_none();
    let is_complete =
        ["rcrt1.o", "libc.a", "libm.a", "libgcc.a", "libgcc_eh.a"].iter().all(|name| located(name).is_some());
    if !(is_native && is("CARGO_CFG_TARGET_ENV", "gnu") && is_complete) {
        return;
    }
    for (shared, archives) in STAND_INS {
        let paths: Vec<String> =
            archives.split(' ').filter_map(located).map(|path| format!("{path:?}")).collect();
        fs::write(folder.join(shared), format!("GROUP({})\n", paths.join(" "))).expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-link-arg-bins=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
}
