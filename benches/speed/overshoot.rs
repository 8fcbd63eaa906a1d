//! How far a program that races past its memory ceiling gets before a sample stops it.

use crate::contest::{command, qharden, words};

const HOGS: [(&str, &str); 2] = [
    ("one process", "import time; x = b'x' * (1 << 30); time.sleep(9)"),
    (
        "eight children",
        "import os, time\nfor _ in range(8):\n if os.fork() == 0: x = b'x' * (128 << 20); break\ntime.sleep(9)",
    ),
];

fn worst(code: &str, mebibytes: u64) -> f64 {
    let peak = |_| {
        let line = qharden(&format!("run --memory {mebibytes}MiB --report - -- python3 -I -c"));
        let report: serde_json::Value =
            serde_json::from_slice(&command(&line).arg(code).output().unwrap().stdout).unwrap();
        assert_eq!(report["limit"]["name"], "memory");
        report["usage"]["peak_memory_bytes"].as_u64().unwrap()
    };
    (0..20).map(peak).max().unwrap() as f64 / (mebibytes << 20) as f64
}

pub fn measure() {
    println!("the worst peak of 20 runs, as a multiple of the ceiling");
    for busy_cores in [0, std::thread::available_parallelism().unwrap().get()] {
        let spin = |_| command(&words("sh -c")).arg("while [ -e /proc/$PPID ]; do :; done").spawn().unwrap();
        let mut spinners = Vec::from_iter((0..busy_cores).map(spin));
        for (hog, code) in HOGS {
            let [small, large] = [64, 512].map(|mebibytes| worst(code, mebibytes));
            println!("  {hog:<15} {busy_cores} cores busy: {small:.2} at 64 MiB, {large:.2} at 512 MiB");
        }
        spinners.iter_mut().for_each(|spinner| _ = spinner.kill().and_then(|()| spinner.wait()).unwrap());
    }
}
