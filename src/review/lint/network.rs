//! Findings about hosts and credentials.

use super::Finding;
use qharden_policy::endpoint::{Endpoint, Host, special};
use qharden_policy::profile::outline::Outline;
use qharden_policy::span::Span;
use qharden_policy::text::quoted;

/// Anyone can have a name below these.
const RENTED: &str = "amazonaws.com appspot.com azurewebsites.net cloudfront.net co.uk fly.dev github.io githubusercontent.com \
    herokuapp.com netlify.app ngrok-free.app ngrok.io nip.io pages.dev run.app sslip.io vercel.app windows.net workers.dev";

pub(super) fn findings(outline: &Outline) -> Vec<Finding> {
    let policy = &outline.policy;
    let mut findings =
        Vec::from_iter(outline.hosts.iter().filter_map(|(entry, place)| of_host(outline, entry, place)));
    let first = outline.hosts.iter().map(|(_, place)| place).chain(outline.credentials.values()).next();
    let lacking = ["socket", "connect"].into_iter().find(|call| !policy.syscalls.may_allow(call));
    findings.extend(first.zip(lacking).map(|(place, call)| {
        let message = format!("the program cannot reach the proxy, since {call} is not allowed");
        Finding::new(
            "network.no_sockets",
            Some(place),
            [&message, "this grant does nothing", "allow \"@sockets\" and \"@inet\""],
        )
    }));
    for (name, credential) in &policy.egress.credentials {
        if credential.methods.is_empty() && credential.paths.is_empty() {
            let message = format!("the credential {} is good for any request", quoted(name));
            let why = "the program can do all that the secret can, which may include making a new one";
            let words = [&message, why, "list the `methods` and `paths` that it needs"];
            findings.push(Finding::new(
                format!("credential.unscoped:{name}"),
                outline.credentials.get(name),
                words,
            ));
        }
    }
    if let Some(secret) = policy.image.as_deref().and_then(super::paths::secret_in_image) {
        let message = format!("the image holds {}", quoted(secret));
        let words = [
            &message,
            "all of an image is granted, so the program may read and print it",
            "delete it from the image",
        ];
        findings.push(Finding::new("image.secret", outline.image.as_ref(), words));
    }
    findings
}

fn of_host(outline: &Outline, entry: &Endpoint, place: &Span) -> Option<Finding> {
    let shown = quoted(entry.to_string());
    let finding = |kind: &str, words: [&str; 3]| {
        Some(Finding::new(format!("network.{kind}:{entry}"), Some(place), words))
    };
    let is_rented =
        |domain: &str| RENTED.split(' ').any(|rented| format!(".{domain}").ends_with(&format!(".{rented}")));
    match &entry.host {
        Host::Below(domain) if !domain.contains('.') || is_rented(domain) => finding(
            "wide",
            [
                &format!("{shown} may cover names that anyone can register"),
                "the program can send its data to a stranger",
                "name the hosts",
            ],
        ),
        Host::Address(address) if special(*address) == Some("link-local") => finding(
            "metadata",
            [
                &format!("{shown} is link-local"),
                "a cloud's metadata service hands out the machine's keys there",
                "remove this entry",
            ],
        ),
        Host::Address(address) => finding(
            "private",
            [
                &format!("{shown} is a {} address", special(*address)?),
                "services there often trust whoever calls",
                "make sure that this one does not",
            ],
        )
        .map(Finding::into_note),
        _ => {
            let wider =
                outline.policy.egress.allow.iter().find(|other| *other != entry && other.covers(entry))?;
            finding(
                "covered",
                [
                    &format!("{shown} is covered by {}", quoted(wider.to_string())),
                    "it changes nothing",
                    "remove one of them",
                ],
            )
            .map(Finding::into_note)
        }
    }
}
