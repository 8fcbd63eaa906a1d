//! A start through the library, from a caller with a large heap and from a small one.

use crate::contest::{Contest, myself, printed};
use qharden::{Job, Policy, Sandbox, Status};
use std::time::Instant;

pub fn measure() {
    let contestants = [("a small caller", myself("as-owner 0")), ("4 GiB resident", myself("as-owner 4096"))];
    Contest { title: "Sandbox::run of /usr/bin/true", unit: "ms", rounds: 7, against: &["a small caller"] }
        .run(&contestants, printed);
}

pub fn own(mebibytes: usize) {
    let _heap = std::hint::black_box(vec![1u8; mebibytes << 20]);
    let (sandbox, job) =
        (Sandbox::new(&Policy::load("default").unwrap()).unwrap(), Job::command("/usr/bin/true"));
    let time = |_| {
        let start = Instant::now();
        assert_eq!(sandbox.run(&job).unwrap().report.status, Status::Ok);
        start.elapsed().as_secs_f64() * 1000.0
    };
    println!("{}", crate::contest::median((0..300).map(time).collect()));
}
