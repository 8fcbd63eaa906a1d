//! Cold start.

use crate::contest::{Contest, milliseconds, peers, qharden, words};

pub fn measure() {
    for (program, rounds) in [("/usr/bin/true", 600), ("/usr/bin/python3 -I -c pass", 200)] {
        let runners =
            [("no sandbox", Vec::new()), ("qharden", qharden("run --"))].into_iter().chain(peers(""));
        let contestants =
            Vec::from_iter(runners.map(|(name, before)| (name, [before, words(program)].concat())));
        Contest { title: program, unit: "ms", rounds, against: &["no sandbox", "bwrap"] }
            .run(&contestants, milliseconds);
    }
}
