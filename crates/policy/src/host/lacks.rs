//! What this process has found the host to refuse. No start pays for asking in advance.

use crate::error::{Error, Lack};
use qharden_core::sys;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// How long a refusal of namespaces is believed before one run tries them again.
const TRUSTED_NS: u64 = 1_000_000_000;

static CAUSES: [OnceLock<String>; 2] = [OnceLock::new(), OnceLock::new()];
static NAMESPACES_REFUSED_AT: AtomicU64 = AtomicU64::new(0);
static NAMESPACES_HAVE_WORKED: AtomicBool = AtomicBool::new(false);

/// For each [`Lack`], why the host refuses it.
pub type Lacks = [Option<&'static str>; 2];

pub fn known() -> Lacks {
    let [namespaces, listener] = CAUSES.each_ref().map(|cause| cause.get().map(String::as_str));
    [namespaces.filter(|_| !namespaces_have_worked()), listener]
}

/// Like [`known`], but now and then one run is told of no lack of namespaces, so that a passing failure does not last.
pub fn for_next_run() -> Lacks {
    let (mut lacks, now) = (known(), sys::now());
    let renewed = |at: u64| (now > at + TRUSTED_NS).then_some(now);
    lacks[Lack::Namespaces as usize]
        .take_if(|_| NAMESPACES_REFUSED_AT.fetch_update(Relaxed, Relaxed, renewed).is_ok());
    lacks
}

pub fn remember(lack: Lack, error: &Error) {
    if lack == Lack::Namespaces {
        NAMESPACES_REFUSED_AT.store(sys::now(), Relaxed);
    }
    CAUSES[lack as usize].get_or_init(|| error.to_string());
}

/// From now on, a failure to make them is an error, and no reason for a weaker posture.
pub fn note_that_namespaces_work() {
    NAMESPACES_HAVE_WORKED.store(true, Relaxed);
}

pub fn namespaces_have_worked() -> bool {
    NAMESPACES_HAVE_WORKED.load(Relaxed)
}
