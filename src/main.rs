//! The `qharden` command.

fn main() -> std::process::ExitCode {
    qharden::cli::main()
}
