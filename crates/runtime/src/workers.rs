//! Works through a stream on several threads, holding no more of it than is being worked on.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Takes no new item after the first failure, which is returned.
pub fn for_each<T, E: Send>(
    items: impl Iterator<Item = T> + Send,
    threads: usize,
    work: impl Fn(T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let (items, has_failed) = (Mutex::new(items.fuse()), AtomicBool::new(false));
    let next = || items.lock().ok().filter(|_| !has_failed.load(Relaxed))?.next();
    let worker =
        || std::iter::from_fn(next).try_for_each(&work).inspect_err(|_| has_failed.store(true, Relaxed));
    std::thread::scope(|scope| {
        // Under a low process limit, fewer threads do the same work.
        let others: Vec<_> = (0..threads)
            .map_while(|_| std::thread::Builder::new().spawn_scoped(scope, worker).ok())
            .collect();
        // A new thread's allocations lie close together, so each fork leaves fewer pages to be copied.
        let own = if others.is_empty() { worker() } else { Ok(()) };
        others.into_iter().fold(own, |result, thread| result.and(thread.join().expect("no worker panics")))
    })
}
