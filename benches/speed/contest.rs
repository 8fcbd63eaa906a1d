//! Commands that take turns, and their medians.

use std::process::{Command, Stdio};
use std::time::Instant;

pub type Words = Vec<String>;

pub fn words(line: &str) -> Words {
    line.split_whitespace().map(str::to_owned).collect()
}

/// A copy elsewhere lets an ordinary user measure a build in a closed home.
pub fn qharden(rest: &str) -> Words {
    [vec![std::env::var("QHARDEN").unwrap_or(env!("CARGO_BIN_EXE_qharden").to_owned())], words(rest)].concat()
}

pub fn myself(rest: &str) -> Words {
    [vec![std::env::current_exe().unwrap().to_str().unwrap().to_owned()], words(rest)].concat()
}

pub fn on_path(name: &str) -> Option<String> {
    let mut paths = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH")?))
        .into_iter()
        .map(|folder| folder.join(name));
    paths.find(|path| path.is_file())?.into_os_string().into_string().ok()
}

/// What goes before a command in each peer that is installed, with `shown` readable inside.
pub fn peers(shown: &str) -> Vec<(&'static str, Words)> {
    let known = [
        (
            "bwrap",
            "--unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp",
            format!("--ro-bind {shown} {shown} --ro-bind-try /etc/alternatives /etc/alternatives"),
        ),
        (
            "nsjail",
            "-Mo -Q -R /usr -R /lib -R /lib64 -R /dev/null -T /tmp --rlimit_as inf",
            format!("-R {shown}"),
        ),
        ("sandlock", "run -r /usr -r /lib -r /lib64", format!("-r {shown}")),
    ];
    let peer = |(name, usual, more): (&'static str, &str, String)| {
        let more = if shown.is_empty() { "" } else { &more };
        Some((name, [vec![on_path(name)?], words(&format!("{usual} {more} --"))].concat()))
    };
    known.into_iter().filter_map(peer).collect()
}

pub fn command(words: &Words) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env_clear().env("PATH", "/usr/bin:/bin").stdin(Stdio::null());
    command
}

pub fn milliseconds(words: &Words) -> f64 {
    let (mut command, start) = (command(words), Instant::now());
    assert!(command.status().unwrap().success(), "{words:?} failed");
    start.elapsed().as_secs_f64() * 1000.0
}

/// The number that the command prints.
pub fn printed(words: &Words) -> f64 {
    let output = command(words).stderr(Stdio::inherit()).output().unwrap();
    String::from_utf8_lossy(&output.stdout).trim().parse().unwrap_or_else(|_| panic!("{words:?} failed"))
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

pub struct Contest<'a> {
    pub title: &'a str,
    pub unit: &'a str,
    pub rounds: usize,
    /// The contestants that the others are given as a ratio to, if they take part.
    pub against: &'a [&'a str],
}

impl Contest<'_> {
    pub fn run(&self, contestants: &[(&str, Words)], measure: impl Fn(&Words) -> f64) {
        let mut samples = vec![Vec::new(); contestants.len()];
        for round in 0..self.rounds {
            // What one leaves for the kernel to clear up slows the next, so the order changes.
            let mut order = Vec::from_iter(0..contestants.len());
            order.sort_by_key(|turn| {
                std::hash::BuildHasher::hash_one(
                    &rustc_hash::FxBuildHasher,
                    (turn, round * 7919 + turn * round),
                ) >> 20
                    & 0xffff
            });
            order.into_iter().for_each(|turn| samples[turn].push(measure(&contestants[turn].1)));
        }
        let medians =
            Vec::from_iter(contestants.iter().map(|(name, _)| *name).zip(samples.into_iter().map(median)));
        println!("{} (medians of {})", self.title, self.rounds);
        for (name, own) in &medians {
            let bases = medians.iter().filter(|(base, _)| self.against.contains(base));
            let ratios =
                String::from_iter(bases.map(|(base, theirs)| format!("  {:5.2} of {base}", own / theirs)));
            println!("  {name:<22} {own:9.2} {}{ratios}", self.unit);
        }
    }
}
