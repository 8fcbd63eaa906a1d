//! The `qharden` command.

// With the unwinder linked in, the loader has one library less to find at every start.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static")]
#[allow(unsafe_code)]
unsafe extern "C" {}

fn main() -> std::process::ExitCode {
    qharden::cli::main()
}
