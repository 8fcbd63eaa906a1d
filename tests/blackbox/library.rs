//! The library inside a program with many threads.

use crate::fixture::Fixture;
use qharden::{Job, Limit, Policy, Sandbox, Status};

crate::cases![five_thousand_launches_from_eight_threads: "long" "own process"];

pub fn descriptors_and_children() -> (usize, Vec<u32>) {
    let myself = procfs::process::Process::myself().unwrap();
    let children =
        myself.tasks().unwrap().flatten().flat_map(|task| task.children().unwrap_or_default()).collect();
    (myself.fd_count().unwrap(), children)
}

fn five_thousand_launches_from_eight_threads(_: &Fixture) {
    let mut policy = Policy::load("default").unwrap();
    let sandbox = Sandbox::new(policy.set_limit(Limit::Output, "100").unwrap()).unwrap();
    let launch = |number: usize| match number % 50 {
        0 => assert_eq!(sandbox.run(&Job::command("yes")).unwrap().report.status, Status::Limit),
        1 => {
            assert_eq!(sandbox.run(&Job::command("absent")).unwrap_err().kind(), qharden::ErrorKind::NotFound)
        }
        2 => assert_eq!(
            sandbox.run(&Job::command("sh").args(["-c", "sleep 9 & exit 3"])).unwrap().report.exit_code,
            Some(3)
        ),
        _ => {
            let outcome = sandbox.run(&Job::command("cat").stdin(number.to_string())).unwrap();
            assert_eq!(
                (outcome.report.status, outcome.stdout),
                (Status::Ok, number.to_string().into_bytes())
            );
        }
    };
    let before = descriptors_and_children();
    let launched: usize = std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..8).map(|first| scope.spawn(move || (first..5000).step_by(8).map(launch).count())).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    assert_eq!((launched, descriptors_and_children()), (5000, before));
}
