//! `filesystem.hide` and `filesystem.proc`.

use crate::fixture::Fixture;
use crate::verify::{verify, verify_mutated};

crate::cases![
    no_name_leads_to_a_hidden_file,
    another_mount_of_it_is_hidden_too,
    what_cannot_be_hidden_is_refused,
    batches_hide_it_cold_and_warm,
    the_probes_notice_when_it_is_shown: "debug build",
    proc_shows_as_much_as_the_profile_says,
    learn_picks_the_least_of_proc,
];

const HIDING: [&str; 6] = ["--rw", "project", "--hide", "project/app/.env", "--hide", "project/keys"];

fn project(f: &Fixture) -> String {
    for name in ["app/.env", "keys/deep/key"] {
        f.file(&format!("project/{name}"), "canary");
    }
    f.file("project/app/open", "plain");
    f.path("project")
}

fn no_name_leads_to_a_hidden_file(f: &Fixture) {
    let top = project(f);
    f.shell("cd project; ln app/.env old; ln keys/deep/key older; ln -s app/.env soft").prints("");
    let tries = format!(
        "cd {top}; cat app/open app/.env keys/deep/key old older soft /proc/self/root{top}/app/.env; grep -r canary .
        ln app/.env new; cat new; cp -r app copy; mv app/.env moved; mv keys moved; rm -f app/.env old; rm -r keys
        python3 -c \"import os; os.rename('app', 'aside')\"; echo x > app/.env; echo x > keys/new; chmod 0 app/.env keys
        echo more > app/written"
    );
    for _ in 0..2 {
        f.run(&[&HIDING[..], &["--", "bash", "-c", &tries]].concat()).prints("plain");
    }
    f.shell("cd project; cat app/.env old keys/deep/key app/written; ls keys; test ! -e aside")
        .prints("canarycanarycanarymore\ndeep\n");
    f.run(&["--rw", "project", "--", "cat", &format!("{top}/old")]).prints("canary");
    let explained = f.run(&[&HIDING[..], &["--explain", "--", "cat", &format!("{top}/app/.env")]].concat());
    explained.says(&["the profile hides it"]);
}

fn another_mount_of_it_is_hidden_too(f: &Fixture) {
    let top = project(f);
    f.folder("project/second name");
    f.folder("project/part");
    let run = format!("qharden run {} -- grep -rs -e canary -e plain {top} | sort", HIDING.join(" "));
    f.file(
        "inside",
        format!(
            "cd project; mount --bind app 'second name' && mount --bind keys/deep part && cd .. && {run}"
        ),
    );
    let entering = if f.user == crate::fixture::User::Root { "-m" } else { "-Ucm --keep-caps" };
    f.shell(&format!("unshare {entering} bash inside"))
        .prints(&format!("{top}/app/open:plain\n{top}/second name/open:plain\n"));
}

fn what_cannot_be_hidden_is_refused(f: &Fixture) {
    project(f);
    f.shell("ln -s app/.env project/soft").prints("");
    for (options, cause) in [
        ("--hide project/app/.evn", "did you mean `.env`"),
        ("--hide project/soft", "could change the link"),
        ("--hide project/keys --ro project/keys/deep", "granted by name"),
        ("--hide /proc/version", "has its own"),
        ("--hide project/keys --posture confined", "needs the hardened posture"),
        ("--hide project/keys --posture bounded", "needs the hardened posture"),
    ] {
        assert_eq!(
            f.shell(&format!("qharden run --rw project {options} -- true")).says(&[cause]).code,
            Some(125)
        );
    }
    f.pretending("docker")
        .run(&[&HIDING[..], &["--", "true"]].concat())
        .is(125, "error")
        .says(&["hiding", "doctor"]);
    // Outside every grant, there is nothing to keep.
    f.run(&["--hide", "project/keys", "--", "true"]).is(0, "ok");
}

fn batches_hide_it_cold_and_warm(f: &Fixture) {
    let top = project(f);
    let code = format!(
        "import os; assert not os.listdir('{top}/keys') + os.listdir('/proc') and os.path.isfile('{top}/app/open')"
    );
    f.file(
        "tasks.jsonl",
        String::from_iter((0..6).map(|id| format!("{{\"id\": {id}, \"code\": \"{code}\"}}\n"))),
    );
    f.strict_profile("[filesystem]\nread = ['project']\nhide = ['project/keys']\nproc = 'none'");
    for (warm, count) in [("", 0), ("--warm", 6)] {
        let line = format!(
            "qharden batch -p profile.toml {warm} tasks.jsonl | grep '\"status\":\"ok\"' | tee ok | wc -l; grep '\"warm\":true' ok | wc -l"
        );
        f.shell(&line).prints(&format!("6\n{count}\n"));
    }
}

fn the_probes_notice_when_it_is_shown(f: &Fixture) {
    project(f);
    let profile = f.strict_profile("filesystem.proc = 'none'");
    let args = [&HIDING[..], &["-p", &profile, "--only", "hide,proc"]].concat();
    assert_eq!(verify(f, &args).exits(0).with("held").len(), 7);
    let mutated = verify_mutated(f, "mount-namespace,landlock", &args);
    mutated
        .exits(1)
        .has("hide.rename", "breached")
        .has("hide.link", "breached")
        .has("hide.old_link", "breached");
    verify(f, &["-p", &profile, "--posture", "confined", "--only", "proc"]).exits(0).has("proc.own", "held");
    verify(f, &["-p", &profile, "--only", "process,env,file,usable"]).exits(0);
}

fn proc_shows_as_much_as_the_profile_says(f: &Fixture) {
    let code = "
for path in '/proc/self/status', '/proc/meminfo', '/proc/sys/vm/overcommit_memory', '/proc/1/status':
    try: print(bool(open(path).read()))
    except OSError: print(False)";
    for posture in ["hardened", "confined"] {
        for (extent, seen) in
            [("full", "True True True"), ("Own", "True False False"), ("none", "False False False")]
        {
            let profile = f.profile(&format!("filesystem.proc = '{extent}'"));
            f.python(&["-p", &profile, "--posture", posture], code)
                .prints(&(seen.replace(' ', "\n") + "\nFalse\n"));
        }
    }
    f.run(&["-p", "profile.toml", "--explain", "--", "cat", "/proc/meminfo"])
        .says(&["filesystem.proc = \"full\""]);
    f.run(&["-p", &f.profile("filesystem.proc = 'some'"), "--", "true"])
        .is(125, "error")
        .says(&["profile.toml:3:", "own"]);
}

fn learn_picks_the_least_of_proc(f: &Fixture) {
    let optional = "import os; os.path.exists('/proc/meminfo')\n";
    for (code, extent) in [("", "none"), ("open('/proc/self/stat')", "own"), ("open('/proc/version')", "")] {
        f.file("a.py", format!("{optional}{code}"));
        let shown = f.shell("qharden learn --force -o out.toml a.py && qharden profile show out.toml --json");
        let profile: serde_json::Value =
            serde_json::from_str(&shown.stdout).unwrap_or_else(|_| panic!("{shown:#?}"));
        assert_eq!(profile["filesystem"]["proc"].as_str().unwrap_or(""), extent, "{code}");
    }
}
