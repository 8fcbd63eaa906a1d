//! `--baseline`: nothing runs, and nothing passes, that allows more.

use crate::fixture::Fixture;
use crate::verify::verify;

crate::cases![
    each_excess_is_named_with_its_line,
    each_command_refuses_with_its_own_code,
    only_the_baselines_acceptances_count,
    a_batch_needs_only_the_languages_that_it_uses,
    learn_stays_within_it,
    no_other_name_leads_past_it,
];

const TEAM: &str = "version = 2\nextends = 'python'\nrun.posture = 'hardened'\nlimits.memory = '256MiB'\n\
                    filesystem = { read = ['data'], hide = ['data/secret'] }\n";

fn team(f: &Fixture) {
    f.file("data/secret", "");
    f.file("data/part/table", "");
    f.file("a.py", "print('ran')");
    f.file("team.toml", TEAM);
}

fn each_excess_is_named_with_its_line(f: &Fixture) {
    team(f);
    let run = |body: &str, options: &str| {
        f.file("child.toml", format!("extends = './team.toml'\n{body}"));
        f.shell(&format!("qharden run --baseline team.toml -p child.toml {options} a.py"))
    };
    run("run.env.COURSE = 'x'\nlimits.memory = '128MiB'", "--env A=b --ro data/part").prints("ran\n");
    for (body, options, said) in [
        ("limits.memory = '1GiB'", "", "memory of 1GiB, not 256MiB (by child.toml:2:8)"),
        ("run.posture = 'confined'", "", "`confined`, on every host (by child.toml:2:15)"),
        ("kernel.allow = ['futex-pi']", "", "[kernel: futex-pi] (by child.toml:2:17)"),
        ("syscalls.allow = ['tee']", "", "tee(…) (by child.toml:2:19)"),
        ("filesystem.write = ['data/part']", "", "data/part` (by child.toml:2:21)"),
        ("network.allow = ['example.org:443']", "", "`example.org:443` (by child.toml:2:18)"),
        ("run.env.PYTHONPATH = '/tmp'", "", "`PYTHONPATH` (by child.toml:2:9)"),
        ("", "--env LD_PRELOAD=a", "`LD_PRELOAD` (by an option)"),
        ("", "--env API_TOKEN=0123456789abcdef", "the variable `API_TOKEN`"),
        ("", "--ro /etc", "reading `/etc` (by an option)"),
        ("", "--cpu-time 1m", "cpu_time of 1m, not 8s (by an option)"),
        ("", "--posture bounded", "`bounded`"),
        ("", "--waive landlock", "`landlock`"),
        ("", "-p python --posture hardened --memory 1MiB --ro data", "data/secret"),
    ] {
        let ran = run(body, options);
        assert_eq!(
            (ran.says(&["beyond the baseline `team.toml`", said]).code, &*ran.stdout),
            (Some(125), "")
        );
    }
    let named = f.shell("cp /usr/bin/true mine; qharden run --baseline team.toml -p team.toml -- ./mine");
    assert_eq!(named.says(&["executing"]).code, Some(125));
}

fn each_command_refuses_with_its_own_code(f: &Fixture) {
    team(f);
    f.file("tasks.jsonl", "{\"id\": 1, \"code\": \"\"}\n");
    f.file("child.toml", "extends = './team.toml'\nlimits.memory = '1GiB'");
    for (command, code) in [
        ("run @ -p child.toml a.py", 125),
        ("batch @ -p child.toml tasks.jsonl", 2),
        ("batch @ tasks.jsonl", 2),
        ("batch @ -p team.toml --max memory=1GiB tasks.jsonl", 2),
        ("learn @ -p child.toml -o out.toml a.py", 2),
        ("env create @ --memory 1GiB name a.py", 2),
        ("profile check @ child.toml", 1),
        ("verify @ -p child.toml --only file.read", 1),
    ] {
        // An option cannot put a looser baseline in the place of the environment's.
        for (variable, option) in
            [("", "--baseline team.toml"), ("team.toml", ""), ("team.toml", "--baseline child.toml")]
        {
            let ran = f
                .shell(&format!("QHARDEN_BASELINE={variable} qharden {} 2>&1", command.replace('@', option)));
            assert!(ran.code == Some(code) && ran.stdout.contains("not 256MiB"), "{command} {ran:#?}");
        }
    }
    assert_eq!(
        f.shell("QHARDEN_BASELINE=absent.toml qharden run a.py").says(&["the baseline", "absent.toml"]).code,
        Some(125)
    );
}

fn only_the_baselines_acceptances_count(f: &Fixture) {
    let (opening, accepting) =
        ("kernel.allow = ['futex-pi']\n", "verify.accept.'surface.futex-pi' = 'needed'\n");
    for (in_baseline, code) in [("", 1), (accepting, 0)] {
        f.file("team.toml", format!("version = 2\nextends = 'python'\n{opening}{in_baseline}"));
        let profile = f.strict_profile(&format!("{opening}{accepting}"));
        verify(f, &["-p", &profile, "--baseline", "team.toml", "--only", "surface.futex-pi"]).exits(code);
        let line = "qharden profile check profile.toml --baseline team.toml --accept surface.futex-pi=mine";
        assert_eq!(f.shell(line).code, Some(code));
    }
    f.strict_profile("limits.memory = '1GiB'\ncheck.accept.baseline = 'mine'");
    assert_eq!(f.shell("qharden profile check profile.toml --baseline python").code, Some(1));
    f.profile("");
    assert_eq!(
        f.shell("qharden run -p profile.toml --baseline python -- true").says(&["profile upgrade"]).code,
        Some(125)
    );
}

fn a_batch_needs_only_the_languages_that_it_uses(f: &Fixture) {
    f.file(
        "tasks.jsonl",
        "{\"id\": 1, \"code\": \"\"}\n{\"id\": 2, \"code\": \"\", \"language\": \"shell\"}\n",
    );
    let results = crate::batch::by_id(&f.shell("qharden batch --baseline python tasks.jsonl").stdout);
    let [first, second] = ["1", "2"].map(|id| &results[id]);
    assert_eq!([&first["status"], &second["status"]], ["ok", "error"]);
    assert!(second["message"].as_str().unwrap().contains("beyond the baseline"), "{second}");
}

fn learn_stays_within_it(f: &Fixture) {
    team(f);
    let line = "export QHARDEN_BASELINE=team.toml; qharden learn --force -o out.toml a.py";
    f.shell(&format!("{line} && qharden run -p out.toml a.py")).prints("ran\n");
    // The envelope would show this.
    f.file("a.py", "open('/etc/shells')");
    assert_eq!(f.shell(line).says(&["no run passed"]).code, Some(1));
    // Nor can what is only readable be run, in the second run that looks for hosts.
    f.file("team.toml", TEAM.replace("read = ['data'],", "read = ['data'], write = ['out'],"));
    let (tool, made) = (f.path("data/part/touch"), f.folder("out") + "/made");
    f.file("a.py", format!("import os, socket; socket.socket(); os.system('{tool} {made}')"));
    f.shell(&format!("cp /usr/bin/touch {tool}; {line} --ro data/part --rw out; ls out")).prints("");
}

fn no_other_name_leads_past_it(f: &Fixture) {
    team(f);
    let linked = f.shell("ln data/secret data/part/copy; qharden run --baseline team.toml --posture hardened --memory 9MiB --ro data/part -- true");
    assert_eq!(linked.says(&["data/part/copy"]).code, Some(125));
    let built = f.shell("qharden env create --baseline team.toml --ro data name a.py");
    assert_eq!(built.says(&["data/secret"]).code, Some(2));

    // As an earlier run could have left it.
    f.file("writing.toml", "version = 2\nextends = 'python'\nfilesystem.write = ['project', 'project/out']");
    let planted = f.shell(
        "mkdir project; ln -s ../data project/out; qharden run --baseline writing.toml --rw data -- true",
    );
    assert_eq!(planted.says(&["the baseline", "an earlier run"]).code, Some(125));

    // The baseline has accepted the secret in its own folder `data`, and not in every one of that name.
    f.file("ours/data/a/id_rsa", "");
    f.file("ours/profile.toml", "version = 2\nextends = 'python'\nfilesystem.read = ['data']");
    f.file("accepting.toml", "version = 2\nextends = 'python'\nfilesystem.read = ['data', 'ours']\ncheck.accept.'path.secret:data' = 'known'");
    assert_eq!(f.shell("qharden profile check ours/profile.toml --baseline accepting.toml").code, Some(1));
}
