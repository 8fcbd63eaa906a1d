//! Where sandboxes get their first process from.

use crate::{cgroup, failure};
use qharden_core::protocol::Failure;
use qharden_core::session::Session;
use qharden_core::spawner::Spawner;
use qharden_core::spec::Namespaces;
use qharden_policy::error::Result;
use qharden_policy::plan::sandbox::usual_namespaces;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

static SHARED: OnceLock<Weak<Inits>> = OnceLock::new();

pub struct Inits {
    early: Mutex<Option<(Namespaces, Session)>>,
    spawner: Spawner,
}

impl Inits {
    /// While the result is kept, every new `Sandbox` uses this spawner, and starts none of its own.
    pub fn shared(spawner: Spawner) -> Arc<Self> {
        let inits = Arc::new(Self { early: Mutex::default(), spawner });
        SHARED.get_or_init(|| Arc::downgrade(&inits));
        inits
    }

    pub(crate) fn for_new_sandbox() -> Result<Arc<Self>> {
        let own = || Spawner::started().map(|spawner| Self { early: Mutex::default(), spawner }.into());
        SHARED.get().and_then(Weak::upgrade).map_or_else(own, Ok).map_err(failure::of_spawner)
    }

    /// Has the kernel make the usual namespaces while the profile is still being read. They are used only if it asks for
    /// exactly those.
    pub fn start_one_early(&self) {
        // This may move the process to another cgroup, which it can only while it has no child.
        let _ = cgroup::parent::find(None);
        let namespaces = usual_namespaces();
        let session = Session::new(&self.spawner, &namespaces, &[]).ok();
        *self.early.lock().unwrap_or_else(PoisonError::into_inner) =
            session.map(|session| (namespaces, session));
    }

    pub(crate) fn session(&self, namespaces: &Namespaces, within: &[BorrowedFd]) -> Result<Session, Failure> {
        let early = self.early.lock().unwrap_or_else(PoisonError::into_inner).take();
        match early {
            Some((its, session)) if its == *namespaces && within.is_empty() => Ok(session),
            _ => Session::new(&self.spawner, namespaces, within),
        }
    }
}
