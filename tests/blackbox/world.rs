//! Runs things beside the resolver and the servers of `world.py`.

use crate::fixture::{Fixture, PYTHON, Ran};

impl Fixture {
    /// A line of bash, in which `run` is `qharden run` with a report and trust in the world's authority.
    pub fn in_world(&self, line: &str) -> Ran {
        let trust = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"]
            .map(|key| format!("--env {key}=$PWD/ca.pem"));
        let run =
            format!("run() {{ qharden run --report report.json --ro ca.pem {} \"$@\"; }}", trust.join(" "));
        let mut command = self.command(PYTHON);
        command.args([
            &self.file("world.py", include_str!("world.py")),
            "bash",
            "-c",
            &format!("{run}\n{line}"),
        ]);
        self.finish(command.env("PATH", format!("{}:/usr/bin:/bin", self.path(""))))
    }

    /// What the world's servers saw of the last command, as lines that start so.
    pub fn seen(&self, start: &str) -> Vec<String> {
        let all = std::fs::read_to_string(self.path("seen.txt")).unwrap();
        all.lines().filter(|line| line.starts_with(start)).map(str::to_owned).collect()
    }
}
