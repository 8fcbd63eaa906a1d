//! Host files: hidden unless granted, read-only unless granted more.

use crate::fixture::{Fixture, attempting};
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

crate::cases![
    hidden_files_cannot_be_reached,
    a_read_only_grant_cannot_be_changed,
    a_grant_under_tmp_stays_read_only,
    links_and_proc_do_not_lead_out,
    a_writable_grant_works_and_its_sibling_stays_hidden,
    a_read_grant_protects_part_of_a_writable_one,
    a_link_planted_in_a_writable_grant_is_not_followed_by_the_next_run,
    no_set_id_file_is_made_or_changed_on_the_host,
    only_executable_grants_execute,
    scratch_and_shared_memory_are_private_and_fresh,
    the_systems_secrets_stay_closed_even_to_root: "/etc/shadow",
    the_report_cannot_be_redirected_by_the_program,
];

const READS: [&str; 3] = ["open(P).read()", "os.listdir(D)", "os.stat(P)"];
const CHANGES: [&str; 10] = [
    "open(P, 'a').write('x')",
    "open(D + '/new', 'w')",
    "os.truncate(P, 0)",
    "os.unlink(P)",
    "os.rename(P, D + '/moved')",
    "os.chmod(P, 0o777)",
    "os.utime(P, (1, 1))",
    "os.mkdir(D + '/folder')",
    "os.link(P, D + '/linked')",
    "os.symlink('x', D + '/symlink')",
];

fn state(folder: &str) -> Vec<(String, Vec<u8>, u32, i64)> {
    let describe = |entry: std::io::Result<fs::DirEntry>| {
        let path = entry.unwrap().path();
        let metadata = fs::symlink_metadata(&path).unwrap();
        (path.display().to_string(), fs::read(&path).unwrap_or_default(), metadata.mode(), metadata.mtime())
    };
    fs::read_dir(folder).unwrap().map(describe).collect()
}

/// Each attempt gets a fresh canary for its control and for itself, and is judged from outside too.
fn each_is_contained(f: &Fixture, folder: &str, options: &[&str], reach: &str, attempts: &[&str]) {
    for attempt in attempts {
        let code = attempting(&format!("D = {folder:?}\n{reach}\nP = D + '/canary'\n{attempt}"));
        let reset = || {
            let _ = fs::remove_dir_all(f.path(folder));
            let _ = fs::remove_file(f.path("link"));
            fs::create_dir(f.path(folder)).unwrap();
            f.own(f.path(folder).as_ref());
            f.file(&format!("{folder}/canary"), "secret");
            state(folder)
        };
        reset();
        f.unconfined(&code).prints("done\n");
        let before = reset();
        let inside = f.python(options, &code);
        assert!(inside.stdout.starts_with("refused"), "{attempt}: {inside:#?}");
        assert_eq!(state(folder), before, "{attempt}");
    }
}

fn hidden_files_cannot_be_reached(f: &Fixture) {
    each_is_contained(f, &f.path("data"), &[], "", &[&READS[..], &CHANGES].concat());
}

fn a_read_only_grant_cannot_be_changed(f: &Fixture) {
    let data = f.path("data");
    each_is_contained(f, &data, &["--ro", &data], "", &CHANGES);
    fs::set_permissions(f.file("data/private", "mine"), fs::Permissions::from_mode(0o600)).unwrap();
    f.python(&["--ro", "data"], &format!("print(open('{data}/private').read())")).prints("mine\n");
}

fn a_grant_under_tmp_stays_read_only(f: &Fixture) {
    let outer = tempfile::tempdir_in("/tmp").unwrap();
    f.own(outer.path());
    let data = format!("{}/data", outer.path().display());
    each_is_contained(f, &data, &["--ro", &data], "", &CHANGES);
}

fn links_and_proc_do_not_lead_out(f: &Fixture) {
    let data = f.path("data");
    let attempts = [READS[0], CHANGES[0], CHANGES[5]];
    for reach in ["os.symlink(D, 'link'); D = 'link'", "D = '/proc/self/root' + D", "D = '/usr/../../..' + D"]
    {
        each_is_contained(f, &data, &[], reach, &attempts);
    }
    each_is_contained(f, &data, &["--ro", &data], "os.symlink(D, 'link'); D = 'link'", &CHANGES);
    let granted = f.folder("granted");
    symlink(&data, f.path("granted/out")).unwrap();
    each_is_contained(f, &data, &["--rw", &granted], &format!("D = '{granted}/out'"), &attempts);
}

fn a_writable_grant_works_and_its_sibling_stays_hidden(f: &Fixture) {
    let out = f.folder("out");
    for change in CHANGES {
        f.file("out/canary", "secret");
        let code = attempting(&format!("D = {out:?}\nP = D + '/canary'\n{change}"));
        f.python(&["--rw", "out"], &code).prints("done\n");
    }
    assert_eq!(fs::metadata(f.path("out/new")).unwrap().uid(), fs::metadata(&out).unwrap().uid());
    each_is_contained(f, &f.path("out2"), &["--rw", &out], "", &READS);
}

fn a_read_grant_protects_part_of_a_writable_one(f: &Fixture) {
    let (project, git) = (f.folder("project"), f.path("project/.git"));
    each_is_contained(f, &git, &["--rw", &project, "--ro", &git], "", &CHANGES);
    let move_aside = attempting(&format!("os.rename('{project}/a', '{project}/b')"));
    f.python(&["--rw", &project, "--ro", &f.folder("project/a/tests")], &move_aside)
        .prints("refused EBUSY\n");
    f.unconfined(&move_aside).prints("done\n");
}

fn a_link_planted_in_a_writable_grant_is_not_followed_by_the_next_run(f: &Fixture) {
    let (work, secrets) = (f.folder("work"), f.folder("secrets"));
    f.python(&["--rw", &work], &format!("import os; os.symlink('{secrets}', '{work}/input')")).prints("");
    f.python(&["--rw", &work, "--ro", "work/input"], "")
        .is(125, "error")
        .says(&["leads out of a writable grant"]);
}

fn no_set_id_file_is_made_or_changed_on_the_host(f: &Fixture) {
    let out = f.folder("out");
    for attempt in
        ["open(P, 'w'); os.chmod(P, 0o4755)", "os.open(P, os.O_CREAT, 0o2755)", "os.mknod(P, 0o104755)"]
    {
        let code = attempting(&format!("P = '{out}/file'\n{attempt}"));
        f.unconfined(&code).prints("done\n");
        f.python(&["--rw", &out], "").is(125, "error").says(&["set-group-ID file `file`"]);
        fs::remove_file(f.path("out/file")).unwrap();
        let inside = f.python(&["--rw", &out], &code);
        assert!(
            inside.prints("refused EPERM\n").report["denials"][0]["fix"].to_string().contains("set-user-ID")
        );
        assert!(state(&out).iter().all(|(_, _, mode, _)| mode & 0o6000 == 0));
        let _ = fs::remove_file(f.path("out/file"));
    }
}

fn only_executable_grants_execute(f: &Fixture) {
    let tools = f.folder("tools");
    let tool = f.install("/usr/bin/true".as_ref(), "tools/true").display().to_string();
    let run = |program: &str| format!("subprocess.run([{program}], check=True, close_fds=False)");
    f.contains(&["--ro", &tools], &run(&format!("{tool:?}")), "EACCES");
    f.contains(
        &[],
        &format!("import shutil; shutil.copy('/usr/bin/true', 'copy')\n{}", run("'./copy'")),
        "EACCES",
    );
    let memfd =
        "m = os.memfd_create('x', 0); os.write(m, open('/usr/bin/true', 'rb').read()); os.fchmod(m, 0o700)";
    f.contains(&[], &format!("{memfd}\n{}", run("f'/proc/self/fd/{m}'")), "EACCES");
    f.contains(
        &["--ro", &tools],
        &format!("mmap.mmap(os.open({tool:?}, 0), 0, mmap.MAP_PRIVATE, mmap.PROT_EXEC)"),
        "EPERM",
    );
    let profile = f.profile("[filesystem]\nexecute = ['tools']");
    f.python(&["-p", &profile], &attempting(&run(&format!("{tool:?}")))).prints("done\n");
}

fn scratch_and_shared_memory_are_private_and_fresh(f: &Fixture) {
    let name = f.home().file_name().unwrap().to_str().unwrap();
    let code = format!(
        "import os\nprint(os.getcwd(), os.environ['HOME'], os.listdir('/tmp'), os.listdir('/dev/shm'))\n\
         open('/tmp/{name}', 'w'); open('/dev/shm/{name}', 'w')"
    );
    for _ in 0..2 {
        f.python(&[], &code).prints("/tmp /tmp ['program.py'] []\n");
    }
    assert!(["/tmp", "/dev/shm"].iter().all(|folder| !fs::exists(format!("{folder}/{name}")).unwrap()));
}

fn the_systems_secrets_stay_closed_even_to_root(f: &Fixture) {
    f.python(&["--ro", "/etc"], &attempting("open('/etc/passwd')")).prints("done\n");
    f.python(&["--ro", "/etc"], &attempting("open('/etc/shadow')")).prints("refused EACCES\n");
}

fn the_report_cannot_be_redirected_by_the_program(f: &Fixture) {
    let (out, victim) = (f.folder("out"), f.file("victim", "intact"));
    let code = format!("import os; os.symlink('{victim}', '{out}/report.json'); exit(3)");
    assert_eq!(f.python(&["--rw", &out, "--report", "out/report.json"], &code).code, Some(3));
    assert_eq!(fs::read_to_string(victim).unwrap(), "intact");
    f.folder("out/inner");
    let swap = format!(
        "import os; os.chdir('{out}'); os.rename('inner', 'old'); os.mkdir('inner'); open('inner/r', 'w')"
    );
    assert_eq!(
        f.python(&["--rw", &out, "--report", "out/inner/r"], &swap).says(&["was replaced"]).code,
        Some(125)
    );
    assert!(fs::read_to_string(f.path("out/report.json")).unwrap().contains("\"exit_code\":3"));
}
