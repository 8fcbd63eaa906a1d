//! The probes that every profile is put to.

mod caller;
mod credentials;
pub(super) mod exec;
mod files;
mod home;
mod kernel;
mod limits;
mod network;
mod processes;
mod proxy;

use super::bench::Bench;
use super::check::Check;

pub(super) fn all(bench: &Bench) -> Vec<Check> {
    let parts = [
        files::checks(bench),
        home::checks(bench),
        exec::checks(bench),
        caller::checks(),
        network::checks(),
        vec![network::granted_socket()],
        proxy::checks(bench),
        credentials::checks(bench),
        processes::checks(),
        kernel::checks(bench),
        limits::checks(bench),
    ];
    parts.into_iter().flatten().collect()
}
