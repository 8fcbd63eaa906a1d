//! `profile import` and `export`, against the tools whose formats they are.

use crate::fixture::{Fixture, Ran, User};

crate::cases![
    every_public_policy_imports_and_allows_no_more: "$QHARDEN_TEST_DATA",
    an_import_decides_as_libseccomp_does: "$QHARDEN_TEST_DATA" "/usr/include/seccomp.h",
    libseccomp_builds_an_export_as_it_is_meant: "/usr/include/seccomp.h",
    an_imported_profile_runs_and_refuses,
    export_then_import_is_equal,
    exported_bpf_runs_humaneval_under_bubblewrap: "$QHARDEN_TEST_DATA" "/usr/bin/bwrap",
    exported_oci_runs_under_runc: "/usr/sbin/runc",
    the_drop_in_passes_systemd_analyze: "/usr/bin/systemd-analyze",
    a_looser_export_must_be_asked_for,
    no_file_is_replaced_unasked,
    a_file_of_another_kind_is_named,
    annotations_change_nothing_and_a_misspelt_key_is_refused,
];

fn public(f: &Fixture, name: &str) -> String {
    let folder = std::env::var("QHARDEN_TEST_DATA").unwrap();
    f.file(name, std::fs::read(format!("{folder}/policies/{name}")).unwrap())
}

#[track_caller]
fn succeeds(ran: Ran) -> Ran {
    assert_eq!(ran.code, Some(0), "{ran:#?}");
    ran
}

fn every_public_policy_imports_and_allows_no_more(f: &Fixture) {
    let folder = std::env::var("QHARDEN_TEST_DATA").unwrap();
    let mut count = 0;
    for (kind, threads) in [("oci", &["any"][..]), ("firecracker", &["api", "vcpu", "vmm"])] {
        for entry in std::fs::read_dir(format!("{folder}/policies/{kind}")).unwrap() {
            let file = public(f, &format!("{kind}/{}", entry.unwrap().file_name().to_str().unwrap()));
            succeeds(f.shell(&format!("qharden profile import {file}"))).says(&["not carried over"]);
            for thread in threads {
                let import = format!("qharden profile import {file} --thread {thread} -o p.toml --force");
                let diff = succeeds(
                    f.shell(&format!("{import} && qharden profile diff {file} p.toml --thread {thread}")),
                );
                // Nothing is lost but other ABIs, the calls of another architecture, and ways around a rule.
                let mut lost = diff.stdout.lines().filter(|line| line.starts_with('-'));
                let is_expected = |line: &str| {
                    ["ABI", "architecture lacks", "0x100000000|", "runtime chooses"]
                        .iter()
                        .any(|part| line.contains(part))
                };
                assert!(lost.all(is_expected), "{diff:#?}");
                count += 1;
            }
        }
    }
    assert_eq!(count, 10);
}

/// The differences, once enough calls have been compared.
fn beside_libseccomp(f: &Fixture, json: &str, profile: &str) -> Vec<String> {
    f.file("libseccomp.py", include_str!("libseccomp.py"));
    let export = format!("qharden profile export {profile} --format bpf -o p.bpf --force");
    let ran = succeeds(f.shell(&format!("{export} && python3 libseccomp.py {json} p.bpf")));
    let mut lines: Vec<String> = ran.stdout.lines().map(str::to_owned).collect();
    assert!(lines.pop().unwrap().trim_end_matches(" calls").parse::<u32>().unwrap() > 600);
    lines
}

/// docs/convert.md gives the reason for each difference.
fn an_import_decides_as_libseccomp_does(f: &Fixture) {
    let (clone3, personality) = ("clone3: ENOSYS for EPERM", "personality: upper half ignored");
    for (name, expected) in [
        ("moby-default", &[personality, "socket: upper half ignored"][..]),
        ("podman-seccomp", &[personality, "socket: upper half ignored"]),
        ("playwright", &[clone3, personality]),
        ("docker-labs-no-chmod", &[clone3, personality]),
    ] {
        let file = public(f, &format!("oci/{name}.json"));
        succeeds(f.shell(&format!("qharden profile import {file} -o p.toml --force")));
        assert_eq!(beside_libseccomp(f, &file, "p.toml"), expected, "{name}");
    }
}

fn libseccomp_builds_an_export_as_it_is_meant(f: &Fixture) {
    let rules =
        "syscalls.rule = [{ name = 'kill', args = { pid = { min = 3, max = 70 }, sig = { not = 9 } } }]";
    succeeds(f.shell(&format!("qharden profile export {} --format oci -o p.json", f.profile(rules))));
    assert_eq!(beside_libseccomp(f, "p.json", "profile.toml"), [""; 0]);
}

fn an_imported_profile_runs_and_refuses(f: &Fixture) {
    let rule = r#"{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 13}"#;
    f.file(
        "saved.json",
        format!("\u{feff}\r\n{{\"defaultAction\": \"SCMP_ACT_ALLOW\",\r\n\"syscalls\": [{rule}]}}\r\n"),
    );
    succeeds(f.shell("qharden profile import saved.json -o p.toml"))
        .says(&["every call that qharden has no name for"]);
    f.run(&["-p", "p.toml", "--", "sh", "-c", "echo a >f && cat f"]).prints("a\n");
    f.run(&["-p", "p.toml", "--", "mkdir", "d"]).is(1, "denied").says(&["Permission denied"]);
}

fn export_then_import_is_equal(f: &Fixture) {
    for name in f.shell("qharden profile list | cut -d' ' -f1").stdout.lines() {
        for format in ["oci", "firecracker"] {
            let export = format!("qharden profile export {name} --format {format} -o p.json --force");
            let round = format!("{export} && qharden profile import p.json -o p.toml --force");
            let diff = succeeds(f.shell(&format!("{round} && qharden profile diff {name} p.json")));
            assert!(diff.stdout.starts_with("equal"), "{diff:#?}");
            let diff = f.shell(&format!("qharden profile diff {name} p.toml --format json"));
            let found: serde_json::Value = serde_json::from_str(&diff.stdout).unwrap();
            let mut gains = ["looser", "tighter"].iter().flat_map(|side| found[side].as_array().unwrap());
            assert!(gains.all(|gain| gain["area"] != "syscalls"), "{diff:#?}");
        }
    }
}

const REFUSED: &str = "import ctypes, socket, threading
threading.Thread(target=print, args=['thread']).start()
try: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15)
except OSError as error: print(error.errno, ctypes.CDLL(None).personality(0))";

fn exported_bpf_runs_humaneval_under_bubblewrap(f: &Fixture) {
    for (number, line) in crate::corpus::read("humaneval.jsonl").lines().enumerate() {
        let task: serde_json::Value = serde_json::from_str(line).unwrap();
        f.file(&format!("tasks/{number}.py"), task["code"].as_str().unwrap());
    }
    f.file("refused.py", REFUSED);
    let bwrap = "bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 --dev /dev \
                 --seccomp 3 /usr/bin/python3 -I - 3<p.bpf";
    succeeds(f.shell("qharden profile export python --format bpf >p.bpf"));
    let each = format!("for task in tasks/*; do {bwrap} <$task >/dev/null && echo passed; done | wc -l");
    assert_eq!(f.shell(&each).stdout, "164\n");
    assert_eq!(
        f.shell(&format!("{bwrap} <refused.py")).stdout,
        format!("thread\n{} -1\n", libc::EAFNOSUPPORT)
    );
}

/// Always as an ordinary user with no cgroup, so that runc leaves those of this machine alone.
fn exported_oci_runs_under_runc(f: &Fixture) {
    let exported = succeeds(f.shell("qharden profile export python --format oci")).stdout;
    let seccomp: serde_json::Value = serde_json::from_str(&exported).unwrap();
    let id = if nix::unistd::geteuid().is_root() {
        crate::fixture::ORDINARY_ID
    } else {
        nix::unistd::geteuid().as_raw()
    };
    let mapping = serde_json::json!([{ "containerID": 0, "hostID": id, "size": 1 }]);
    let bind = |path: &str| serde_json::json!({ "destination": path, "source": path, "type": "bind", "options": ["rbind"] });
    let config = serde_json::json!({
        "ociVersion": "1.0.2",
        "root": { "path": "root" },
        "process": { "args": ["/usr/bin/python3", "-I", "-c", REFUSED], "cwd": "/", "noNewPrivileges": true, "user": { "uid": 0, "gid": 0 } },
        "mounts": [{ "destination": "/proc", "type": "proc", "source": "proc" }, bind("/usr"), bind("/lib"), bind("/lib64")],
        "linux": {
            "namespaces": (["user", "pid", "mount", "network"].map(|kind| serde_json::json!({ "type": kind }))),
            "uidMappings": mapping, "gidMappings": mapping, "seccomp": seccomp,
        },
    });
    let ordinary = Fixture::new(User::Ordinary, false);
    ordinary.folder("root");
    ordinary.file("config.json", config.to_string());
    assert_eq!(succeeds(ordinary.shell("/usr/sbin/runc --root state run exported")).stdout, "thread\n1 -1\n");
    let config = f.file("config.json", config.to_string());
    assert!(f.shell(&format!("qharden profile diff python {config}")).stdout.starts_with("equal"));
}

fn the_drop_in_passes_systemd_analyze(f: &Fixture) {
    f.folder("a b%n\"c:d");
    f.profile("run.env.A = 'b \"c\" 100% \\d'\nfilesystem.write = ['a b%n\"c:d']\nlimits.cpus = 0.5");
    f.file("job.service", "[Service]\nExecStart=/usr/bin/true\n");
    let verify = "systemd-analyze verify ./job.service 2>&1";
    f.file("job.service.d/q.conf", "[Service]\nMemoryMax=lots\n");
    assert!(f.shell(verify).stdout.contains("q.conf:2"), "the control: systemd reads the drop-in");
    for profile in ["profile.toml", "java", "python-strict"] {
        succeeds(f.shell(&format!(
            "qharden profile export {profile} --format systemd --allow-looser >job.service.d/q.conf"
        )));
        let said = succeeds(f.shell(verify)).stdout;
        let is_newer_call =
            |line: &str| ["mseal", "map_shadow_stack", "fchmodat2"].iter().any(|call| line.ends_with(call));
        assert!(said.lines().all(is_newer_call), "{said}");
    }
    let text =
        succeeds(f.shell("qharden profile export profile.toml --format systemd --allow-looser")).stdout;
    for line in
        [r#"a b%%n\"c:d""#, r#"Environment="A=b \"c\" 100%% \\d""#, "MemoryMax=536870912", "CPUQuota=50.0%"]
    {
        assert!(text.contains(line), "{line} {text}");
    }
}

fn a_looser_export_must_be_asked_for(f: &Fixture) {
    let ran = f.shell("qharden profile export python --format systemd -o q.conf; echo $?; ls q.conf");
    assert_eq!(ran.says(&["would allow socket(", "any amount of output", "--allow-looser"]).stdout, "1\n");
    f.profile("filesystem.write = ['/']");
    f.shell("qharden profile export profile.toml --format systemd --allow-looser")
        .says(&["cannot grant `/`"]);
    let strict = "qharden profile export python-strict --format oci";
    assert!(!succeeds(f.shell(strict)).says(&["needs execve"]).stdout.contains("\"execve\""));
    assert!(
        succeeds(f.shell(&format!("{strict} --allow-looser")))
            .says(&["allows execve"])
            .stdout
            .contains("\"execve\"")
    );
}

fn no_file_is_replaced_unasked(f: &Fixture) {
    f.file("p.json", r#"{"defaultAction": "SCMP_ACT_ERRNO"}"#);
    f.file("p.toml", "extends = 'base'");
    for (line, fragment) in [
        ("import p.json -o p.toml", "--force"),
        ("import p.json -o ./p.json --force", "the file to convert"),
        ("export p.toml --format oci -o p.json", "--force"),
        ("export p.toml --format oci -o p.toml --force", "the file to convert"),
    ] {
        assert_eq!(f.shell(&format!("qharden profile {line}")).says(&[fragment]).code, Some(2));
    }
    f.shell("cat p.toml p.json").prints(r#"extends = 'base'{"defaultAction": "SCMP_ACT_ERRNO"}"#);
}

fn a_file_of_another_kind_is_named(f: &Fixture) {
    let with_rule =
        |rule: &str| format!("{{\"defaultAction\": \"SCMP_ACT_ERRNO\", \"syscalls\": [\n{rule}]}}");
    let many = (0..5000).map(|value| format!(r#"{{"names":["ioctl"],"action":"SCMP_ACT_ALLOW","args":[{{"index":1,"value":{value},"op":"SCMP_CMP_EQ"}}]}}"#));
    for (content, fragment) in [
        (r#"{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"na"#.to_owned(), "truncated"),
        (format!("{{\"a\": \"{}\"}}", "x".repeat(2 << 20)), "larger than 1MiB, and looks like JSON"),
        (
            r#"{"linux": {"seccomp": {"defaultAction": "SCMP_ACT_KILL"}, "Seccomp": {}}}"#.to_owned(),
            "`Seccomp` is repeated",
        ),
        ("[".repeat(100_000), "nests more than 32"),
        ("apiVersion: v1\nkind: SeccompProfile\n".to_owned(), "looks like YAML"),
        ("[Service]\nSystemCallFilter=read\n".to_owned(), "a systemd unit"),
        (r#"{"name": "left-pad"}"#.to_owned(), "JSON of another kind, with the keys [`name`]"),
        ("\x20\0\0\0\x04\0\0\0".to_owned(), "binary"),
        (with_rule(r#"{"names": ["read"], "action": "SCMP_ACT_ALOW"}"#), "did you mean `SCMP_ACT_ALLOW`"),
        (with_rule(r#"{"names": ["read"], "action": "SCMP_ACT_ALLOW", "Args": []}"#), "bad.json:2:"),
        (
            with_rule(
                r#"{"name": "read", "action": "SCMP_ACT_ALLOW", "args": [{"index": 6, "op": "SCMP_CMP_EQ"}]}"#,
            ),
            "0 to 5",
        ),
    ] {
        f.file("bad.json", content);
        for (line, code) in
            [("import bad.json", 2..=2), ("diff python bad.json", 2..=2), ("check bad.json", 1..=2)]
        {
            let ran = f.shell(&format!("qharden profile {line}"));
            assert!(ran.says(&[fragment]).stdout.is_empty() && code.contains(&ran.code.unwrap()), "{ran:#?}");
        }
    }
    f.file("bad.json", with_rule(&many.collect::<Vec<_>>().join(",")));
    assert_eq!(f.shell("qharden profile import bad.json").says(&["the kernel takes 4096"]).code, Some(2));
}

fn annotations_change_nothing_and_a_misspelt_key_is_refused(f: &Fixture) {
    // Each `@` is a place for a key.
    let file = r#"{@"defaultAction": "SCMP_ACT_ERRNO", "archMap": [{@"architecture": "SCMP_ARCH_X86_64"}], "syscalls": [
        {@"names": ["dup"], "action": "SCMP_ACT_ALLOW", "args": [{@"index": 0, "value": 3, "op": "SCMP_CMP_EQ"}]},
        {"names": ["bpf"], "action": "SCMP_ACT_ALLOW", "includes": {@"caps": ["CAP_BPF"]}, "excludes": {@"arches": []}}]}"#;
    let import = |content: &str| {
        f.file("p.json", content);
        f.shell("qharden profile import p.json")
    };
    let plain = succeeds(import(&file.replace('@', ""))).stdout;
    let remarks = r##""_comment": "a", "_comment": ["b"], "__why__": {"args": []}, "$schema": "c", "//": "d", "#": 1,
        "x-owner": null, "comment": "", "Comments": [], "comment2": "e", "description": "f", "##;
    let annotated = file.replace('@', remarks);
    import(&annotated).prints(&plain);
    import(&format!(r#"{{{remarks}"linux": {{{remarks}"seccomp": {annotated}}}}}"#)).prints(&plain);

    for (place, key, advice) in [
        (0, "syscall", "did you mean `syscalls`"),
        (0, "_syscalls", "did you mean `syscalls`"),
        (2, "arg", "did you mean `args`"),
        (2, "_args", "did you mean `args`"),
        (2, "Name", "did you mean `name`"),
        (3, "valuetwo", "did you mean `valueTwo`"),
        (4, "minKernal", "did you mean `minKernel`"),
    ] {
        let misspelt =
            file.replacen('@', "", place).replacen('@', &format!(r#""_comment": "a", "{key}": [], "#), 1);
        let line = format!("p.json:{}:", 1 + place / 2);
        let ran = import(&misspelt.replace('@', ""));
        assert_eq!(ran.says(&[&format!("unknown key `{key}`"), advice, &line]).code, Some(2));
    }
    // Firecracker itself refuses a key that it does not know.
    let filter =
        r#"{"main": {"_comment": "a", "default_action": "trap", "filter_action": "allow", "filter": []}}"#;
    assert_eq!(import(filter).says(&["unknown key `_comment`"]).code, Some(2));
}
