//! Throughput: many small Python programs, one for each core at a time.

use crate::contest::{Contest, Words, milliseconds, peers, qharden, words};
use serde_json::{Value, json};
use std::fs;

const NUMPY: &str = "import numpy as np\nassert np.linalg.inv(np.eye(8) * 2).sum() == 4";

pub fn measure() {
    let cores = std::thread::available_parallelism().unwrap().get();
    let folder = std::env::var("QHARDEN_TEST_DATA").unwrap_or_default();
    match fs::read_to_string(format!("{folder}/corpus/humaneval.jsonl")) {
        Ok(lines) => {
            let code =
                |line| serde_json::from_str::<Value>(line).unwrap()["code"].as_str().unwrap().to_owned();
            let programs = Vec::from_iter(lines.lines().map(code));
            [cores, 1].into_iter().for_each(|jobs| contest("HumanEval", &programs, jobs, ""));
        }
        Err(_) => println!("HumanEval: skipped, since QHARDEN_TEST_DATA has no corpus/humaneval.jsonl"),
    }
    contest("programs that import numpy", &vec![NUMPY.to_owned(); 100], cores, "--preload numpy");
}

fn contest(title: &str, programs: &[String], jobs: usize, preload: &str) {
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let folder = folder.path().to_str().unwrap();
    let (mut paths, mut tasks) = (String::new(), String::new());
    for (id, code) in programs.iter().enumerate() {
        fs::write(format!("{folder}/{id}.py"), code).unwrap();
        paths += &format!("{folder}/{id}.py\n");
        tasks += &format!("{}\n", json!({ "id": id, "code": code }));
    }
    fs::write(format!("{folder}/paths"), paths).unwrap();
    fs::write(format!("{folder}/tasks"), tasks).unwrap();
    let each = |before: Words| {
        [words(&format!("xargs -a {folder}/paths -n1 -P{jobs}")), before, words("/usr/bin/python3 -I")]
            .concat()
    };
    let batch = |options: &str| {
        qharden(&format!("batch -q -j{jobs} {folder}/tasks --force -o {folder}/results {options}"))
    };
    let mut contestants = vec![
        ("no sandbox", each(Vec::new())),
        ("qharden, cold", batch("")),
        ("qharden, warm", batch(&format!("--warm {preload}"))),
    ];
    contestants.extend(peers(folder).into_iter().map(|(name, before)| (name, each(before))));
    let title = &format!("{title}, {} of them, {jobs} at a time", programs.len());
    Contest { title, unit: "ms", rounds: 9, against: &["no sandbox"] }.run(&contestants, |words| {
        let time = milliseconds(words);
        let results = fs::read_to_string(format!("{folder}/results")).unwrap_or_default();
        assert!(results.lines().all(|line| line.contains("\"status\":\"ok\"")), "{words:?} has failures");
        time
    });
}
