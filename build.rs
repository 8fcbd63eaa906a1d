//! Links the `qharden` binary statically where the C library allows it. That takes the dynamic
//! loader out of every start, and makes the fork and the exit of the sandbox's init cheaper.
//!
//! `-C target-feature=+crt-static` would do the same, but cargo cannot set it for one binary.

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
    let is = |key: &str, value: &str| env::var(key).is_ok_and(|found| found == value);
    let is_native = env::var("HOST") == env::var("TARGET") && env::var_os("RUSTC_LINKER").is_none();
    let is_complete =
        ["rcrt1.o", "libc.a", "libm.a", "libgcc.a", "libgcc_eh.a"].iter().all(|name| located(name).is_some());
    if !(is_native && is("CARGO_CFG_TARGET_ENV", "gnu") && is_complete) {
        return;
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    for (shared, archives) in STAND_INS {
        let paths: Vec<String> =
            archives.split(' ').filter_map(located).map(|path| format!("{path:?}")).collect();
        fs::write(Path::new(&folder).join(shared), format!("GROUP({})\n", paths.join(" ")))
            .expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-link-arg-bins=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
}
