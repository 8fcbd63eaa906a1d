//! The CI jobs of the docs, taken from the pages and run as their services run them. Each must fail when it should.

use crate::fixture::{Fixture, Ran};
use yaml_rust2::{Yaml, YamlLoader};

crate::cases![
    every_job_passes_a_sound_profile_and_fails_any_other: "long" "/usr/bin/git",
    the_comparison_fails_on_what_a_branch_adds: "long" "/usr/bin/git",
    the_comparison_fails_if_it_cannot_be_made: "long" "/usr/bin/git",
    the_comparison_can_report_and_go_on: "long" "/usr/bin/git",
    the_action_checks_verifies_and_compares: "long" "/usr/bin/git",
    the_hook_fails_on_a_finding,
];

const SOUND: &str = "extends = 'python'\nlimits.memory = '96MiB'\n";
const WIDER: &str = "extends = 'python'\nlimits.memory = '128MiB'\n";

/// Stands in for the install, which would take minutes. What it installs runs only two probes, for the same reason.
const CARGO: &str = r#"#!/bin/bash -e
[ "$*" = "install --locked --path tools/qharden" ]
[ -e tools/qharden/Cargo.toml ]
cp "$HOME/short-qharden" "$HOME/bin/qharden"
"#;
const SHORT_QHARDEN: &str = r#"#!/bin/bash
[ "$1" != verify ] || set -- "$@" --only syscall.ptrace,limit.memory.over
exec "$HOME/qharden" "$@"
"#;
const GIT_CONFIG: &str = "[user]\nname = a\nemail = a@example.org\n[protocol]\nallow = never\n[protocol \"file\"]\nallow = always\n";

/// Scripts that run in turn, each in `bash -e`, until one fails.
#[derive(Clone, Debug)]
struct Job {
    page: String,
    steps: Vec<String>,
}

/// One for each YAML block of the docs and the README.
fn jobs() -> Vec<Job> {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = std::fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut jobs = Vec::new();
    for path in pages.chain([root.join("README.md")]).filter(|path| path.is_file()) {
        let (page, text) = (path.file_name().unwrap().display(), std::fs::read_to_string(&path).unwrap());
        for rest in text.replace("```yml\n", "```yaml\n").split("```yaml\n").skip(1) {
            let block = rest.split("\n```").next().unwrap();
            let steps = steps(&YamlLoader::load_from_str(block).unwrap()[0]);
            assert!(!steps.is_empty(), "no step is found in this block of {page}:\n{block}");
            jobs.push(Job { page: page.to_string(), steps });
        }
    }
    jobs
}

/// GitHub starts a shell for each `run`, and GitLab one for a whole `script`.
fn steps(node: &Yaml) -> Vec<String> {
    for key in ["continue-on-error", "allow_failure", "if", "shell"] {
        assert!(node[key].is_badvalue(), "`{key}` changes what fails, and this test does not follow it");
    }
    match (node, &node["run"], &node["script"]) {
        (_, Yaml::String(script), _) => vec![script.clone()],
        (.., Yaml::Array(lines)) => {
            vec![Vec::from_iter(lines.iter().map(|line| line.as_str().unwrap())).join("\n")]
        }
        (Yaml::Array(items), ..) => items.iter().flat_map(steps).collect(),
        (Yaml::Hash(members), ..) => members.values().flat_map(steps).collect(),
        _ => Vec::new(),
    }
}

/// The guide's last step, alone.
fn comparison() -> Job {
    let mut job = jobs().into_iter().find(|job| job.page == "guide.md").unwrap();
    job.steps.retain(|step| step.contains("profile diff"));
    assert_eq!(job.steps.len(), 1);
    job
}

/// A repository with the branches `main` and `change`, and qharden as a submodule. Each is made by a line of shell.
fn repository(f: &Fixture, on_main: &str, on_change: &str) {
    f.file(".gitconfig", GIT_CONFIG);
    f.file("bin/cargo", CARGO);
    f.file("short-qharden", SHORT_QHARDEN);
    f.file("sound.toml", SOUND);
    f.file("wider.toml", WIDER);
    let line = format!(
        "set -e; chmod +x bin/cargo short-qharden; rm -rf origin tools
        commit() {{ git add -A; git commit -q --allow-empty -m x; }}
        git init -q tools; cd tools; touch Cargo.toml; cp ~/sound.toml parent.toml; commit
        git init -q -b main ~/origin; cd ~/origin; git submodule -q add ~/tools tools/qharden
        {on_main}; commit; git checkout -q -b change; {on_change}; commit"
    );
    f.shell(&line).prints("");
}

/// Runs a job on a shallow checkout of `change`, where namespaces are refused. Also returns the step summary.
fn run(f: &Fixture, job: &Job) -> (Ran, String) {
    f.file("pretend.py", include_str!("pretend.py"));
    for (position, step) in job.steps.iter().enumerate() {
        f.file(&format!("steps/{position}"), step);
    }
    let installs = job.steps.iter().any(|step| step.contains("cargo install"));
    let checkout = format!(
        "set -e; rm -rf checkout temp bin/qharden; mkdir temp; : > summary; {installs} || cp short-qharden bin/qharden
        git clone -q --depth 1 --recurse-submodules -b change file://$HOME/origin checkout"
    );
    f.shell(&checkout).prints("");
    let line = format!(
        "set -e; cd checkout
        export PATH=~/bin:/usr/bin:/bin RUNNER_TEMP=~/temp GITHUB_STEP_SUMMARY=~/summary GITHUB_SHA=$(git rev-parse HEAD)
        for step in $(seq 0 {}); do bash -e ~/steps/$step; done",
        job.steps.len() - 1
    );
    let host = ["-IS", "pretend.py", "docker", "bash", "-c", &line];
    let ran = f.finish(f.command(crate::fixture::PYTHON).args(host));
    (ran, std::fs::read_to_string(f.path("summary")).unwrap())
}

fn every_job_passes_a_sound_profile_and_fails_any_other(f: &Fixture) {
    let jobs = jobs();
    assert!(jobs.len() >= 3, "{jobs:#?}");
    // The change is on both branches, so that no comparison can be what fails.
    for (change, code, said) in [
        ("true", 0, "limit"),
        ("echo \"syscalls.allow = ['ptrace']\" >> grader.toml", 1, "syscall.ptrace"),
        ("sed -i s/96MiB/1TiB/ grader.toml", 3, "too large to exercise"),
        ("rm grader.toml", 2, "grader.toml"),
    ] {
        repository(f, &format!("cp ~/sound.toml grader.toml; {change}"), "true");
        for job in &jobs {
            let (ran, _) = run(f, job);
            let junit = std::fs::read_to_string(f.path("checkout/verify.xml")).unwrap_or_default();
            let output = [&*ran.stdout, &ran.stderr, &junit].concat();
            assert!(ran.code == Some(code) && output.contains(said), "{change} {job:#?} {ran:#?} {junit}");
        }
    }
}

fn the_comparison_fails_on_what_a_branch_adds(f: &Fixture) {
    let (sound, wider) = ("cp ~/sound.toml grader.toml", "cp ~/wider.toml grader.toml");
    let child_of = |parent: &str| format!("echo \"extends = '{parent}'\" > grader.toml");
    let more = "+ NEW allows memory of 128MiB, not 96MiB";
    for (on_main, on_change, code, said) in [
        (sound, "true", 0, "equal"),
        (wider, sound, 0, "tighter"),
        (sound, wider, 1, more),
        ("true", sound, 1, "+ NEW allows read(…)"),
        (
            &format!("cp ~/sound.toml parent.toml; {}", child_of("parent.toml")),
            "cp ~/wider.toml parent.toml",
            1,
            more,
        ),
        (
            &child_of("tools/qharden/parent.toml"),
            "(cd ~/tools; cp ~/wider.toml parent.toml; commit); git -C tools/qharden pull -q",
            1,
            more,
        ),
        // Git would take a tag before a branch of the same name.
        (sound, &format!("{wider}; commit; git tag main"), 1, more),
    ] {
        repository(f, on_main, on_change);
        let (ran, summary) = run(f, &comparison());
        assert!(ran.code == Some(code) && summary.contains(said), "{on_change} {summary} {ran:#?}");
        f.shell("cd checkout; git status --porcelain; git diff origin/change").prints("");
    }
}

/// Makes each repository in which there is nothing to compare, and demands that `job` fail there with no verdict.
fn fails_without_a_verdict(f: &Fixture, job: &Job) {
    let (sound, broken) = ("cp ~/sound.toml grader.toml", "echo 'limits.memroy = 1' > grader.toml");
    for (on_main, on_change, said) in [
        (sound, "cp ~/wider.toml grader.toml; git branch -m main trunk", "main"),
        (broken, sound, "memroy"),
        (sound, broken, "memroy"),
        (sound, "rm grader.toml", "grader.toml"),
    ] {
        repository(f, on_main, on_change);
        let (ran, summary) = run(f, job);
        assert!(ran.says(&[said]).code != Some(0) && summary.is_empty(), "{on_change} {summary} {ran:#?}");
    }
}

fn the_comparison_fails_if_it_cannot_be_made(f: &Fixture) {
    fails_without_a_verdict(f, &comparison());
}

fn the_comparison_can_report_and_go_on(f: &Fixture) {
    let (_, rest) = include_str!("../../docs/guide.md").split_once("end it with `").unwrap();
    let mut job = comparison();
    job.steps[0] = format!("{} {}", job.steps[0].trim_end(), rest.split('`').next().unwrap());
    repository(f, "cp ~/sound.toml grader.toml", "cp ~/wider.toml grader.toml");
    let (ran, summary) = run(f, &job);
    assert!(ran.code == Some(0) && summary.contains("looser"), "{summary} {ran:#?}");
    fails_without_a_verdict(f, &job);
}

/// The action's own steps, with its inputs put in as GitHub would.
fn action(f: &Fixture, inputs: &[(&str, &str)]) -> Job {
    let action = &YamlLoader::load_from_str(include_str!("../../action.yml")).unwrap()[0];
    f.file("action/contrib/action/run", include_str!("../../contrib/action/run"));
    f.shell("chmod +x action/contrib/action/run").prints("");
    let step = |step: &Yaml| {
        let variable = |(key, value): (&Yaml, &Yaml)| {
            let name = value.as_str().unwrap().trim_start_matches("${{ inputs.").trim_end_matches(" }}");
            let given = [inputs, &[("base", "main")]].concat().into_iter().find(|(known, _)| *known == name);
            let value =
                given.map_or_else(|| action["inputs"][name]["default"].as_str().unwrap(), |(_, value)| value);
            format!("export {}='{value}'\n", key.as_str().unwrap())
        };
        let variables = String::from_iter(step["env"].as_hash().into_iter().flatten().map(variable));
        format!(
            "export GITHUB_ACTION_PATH=~/action; cp ~/short-qharden ~/bin/qharden\n{variables}{}",
            step["run"].as_str().unwrap()
        )
    };
    Job {
        page: "action.yml".to_owned(),
        steps: action["runs"]["steps"].as_vec().unwrap().iter().map(step).collect(),
    }
}

fn the_action_checks_verifies_and_compares(f: &Fixture) {
    let both = "mkdir data; touch data/a; cp ~/sound.toml team.toml; echo \"filesystem.read = ['data']\" >> team.toml; cp team.toml grader.toml";
    let (ptrace, raise) =
        ("echo \"syscalls.allow = ['ptrace']\" >> grader.toml", "sed -i s/96MiB/128MiB/ *.toml");
    let (lenient, bounded) = (("allow-looser", "true"), ("baseline", "team.toml"));
    for (change, inputs, code, said, rule) in [
        ("true", &[bounded][..], 0, "diff: equal", "check.version"),
        (raise, &[], 1, "+ NEW allows memory of 128MiB", ""),
        (raise, &[lenient], 0, "diff: looser", ""),
        (raise, &[lenient, bounded], 1, "error grader.toml:2 check.baseline", "check.baseline"),
        (ptrace, &[lenient], 1, "error grader.toml:4 syscall.ptrace breached", "syscall.ptrace"),
        ("echo 'open(\"ran\", \"w\")' > json.py", &[], 0, "diff: equal", ""),
        ("echo 'limits.memroy = 1' > grader.toml", &[lenient], 1, "memroy", "invalid"),
    ] {
        repository(f, both, change);
        // The shortened `verify` would leave out what `check` finds.
        f.file("short-qharden", SHORT_QHARDEN.replace("--only ", "--only check,"));
        let (ran, summary) = run(f, &action(f, &[inputs, &[("profiles", " grader.toml\n")]].concat()));
        let sarif = std::fs::read_to_string(f.path("checkout/qharden.sarif")).unwrap();
        assert!(
            ran.code == Some(code) && summary.contains(said) && sarif.contains(rule),
            "{change} {summary} {ran:#?}"
        );
        f.shell("cd checkout; git status --porcelain; git worktree list | wc -l")
            .prints("?? qharden.sarif\n1\n");
    }
    repository(f, both, "rm -r data; ln -s /usr/share data");
    let (ran, _) = run(f, &action(f, &[bounded, ("profiles", "grader.toml")]));
    assert_eq!(ran.says(&["leads elsewhere"]).code, Some(2));
}

fn the_hook_fails_on_a_finding(f: &Fixture) {
    let hooks = &YamlLoader::load_from_str(include_str!("../../.pre-commit-hooks.yaml")).unwrap()[0];
    for (body, code) in [("", 0), ("kernel.allow = ['bpf']", 1)] {
        let line = format!("{} {}", hooks[0]["entry"].as_str().unwrap(), f.strict_profile(body));
        assert_eq!(f.shell(&line).code, Some(code));
    }
}
