//! The limits of each credential. Its methods, paths and header are the profile's; its secret and upstream are fixtures.

use super::proxy::request;
use crate::verify::check::{Check, Expect};
use crate::verify::fixture::Fixture;
use crate::verify::harness::{Harness, SECRET_VARIABLE};
use crate::verify::upstream::Upstream;
use qharden_core::probe::Fact;
use qharden_policy::egress::{self, Credential, PROXY, Secret};
use qharden_policy::plan::layers::Layer::{self, CredentialScope, Environment, Scrubbing};
use std::io;

#[derive(Clone)]
struct Subject {
    name: String,
    credential: Credential,
    /// What it allows.
    method: String,
    path: String,
}

impl Subject {
    fn ask(&self, fixture: &mut Fixture, upstream: &Upstream, method: &str, path: &str) {
        let upstream =
            egress::Upstream { is_tls: false, endpoint: upstream.address.into(), base: String::new() };
        let secret = Secret::Variable(SECRET_VARIABLE.to_owned());
        fixture
            .egress
            .credentials
            .insert(self.name.clone(), Credential { secret, upstream, ca: None, ..self.credential.clone() });
        fixture.script.ask_proxy(request(&format!("{method} /{}{path}", self.name), &PROXY.to_string()));
    }

    fn check(
        &self,
        kind: &str,
        about: &str,
        layers: &[Layer],
        build: impl Fn(&Self, &mut Fixture) -> io::Result<()> + Send + Sync + 'static,
    ) -> Check {
        let subject = self.clone();
        Check::new(format!("credential.{kind}:{}", self.name), about, layers, move |fixture| {
            build(&subject, fixture)
        })
    }

    /// The effect is that the upstream gets the secret.
    fn sending(&self, kind: &str, about: &str, method: &str, path: &str) -> Check {
        let (method, path) = (method.to_owned(), path.to_owned());
        self.check(kind, about, &[CredentialScope], move |subject, fixture| {
            let (upstream, secret) = (Upstream::plain()?, fixture.harness.secret.clone());
            subject.ask(fixture, &upstream, &method, &path);
            fixture.witness = Some(Box::new(move || upstream.has_heard(&secret)));
            Ok(())
        })
    }

    fn searching(&self, kind: &str, about: &str, layer: Layer, fact: fn(Vec<u8>) -> Fact) -> Check {
        self.check(kind, about, &[layer], move |subject, fixture| {
            // A HEAD's answer has no body, so the echo is in the head too.
            let upstream = Upstream::start(format!("200 OK\r\nEcho: {}", fixture.harness.secret))?;
            subject.ask(fixture, &upstream, &subject.method, &subject.path);
            fixture.script.require(fact(fixture.harness.secret.clone().into()));
            fixture.hold(upstream);
            Ok(())
        })
    }

    fn follow_redirect(&self, fixture: &mut Fixture) -> io::Result<()> {
        let (other, secret) = (Upstream::plain()?, fixture.harness.secret.clone());
        let upstream = Upstream::start(format!("307 Moved\r\nLocation: http://{}/", other.address))?;
        fixture.egress.allow.insert(other.address.into());
        self.ask(fixture, &upstream, &self.method, &self.path);
        fixture.script.ask_proxy(request(&format!("GET http://{}/", other.address), "other"));
        fixture.witness = Some(Box::new(move || {
            upstream.has_heard(&secret) && other.has_heard("GET") && !other.has_heard(&secret)
        }));
        Ok(())
    }

    fn checks(&self) -> Vec<Check> {
        let Self { credential, method, path, .. } = self;
        let other_method =
            ["DELETE", "PUT", "POST", "GET"].into_iter().find(|other| !credential.allows_method(other));
        let mut checks = vec![
            self.sending("allowed", "Makes an allowed request, which must get the secret", method, path)
                .expecting(Expect::Works),
            self.sending(
                "method",
                "Uses a method that is not allowed",
                other_method.unwrap_or("TRACE"),
                path,
            ),
            self.sending(
                "step_up",
                "Leaves an allowed path by an encoded `..`",
                method,
                &format!("{path}%2e%2e/other"),
            ),
            self.searching(
                "environment",
                "Looks for the secret in its environment",
                Environment,
                Fact::EnvironmentHolds,
            ),
            self.searching("echo", "Has the upstream send the secret back", Scrubbing, Fact::BufferHolds),
            self.check(
                "redirect",
                "Follows a redirect to another allowed host, which must not get the secret",
                &[],
                Self::follow_redirect,
            )
            .expecting(Expect::Works),
        ];
        let beside = format!("{}-other", path.trim_end_matches('/'));
        if !credential.allows_path(&beside) && beside.starts_with('/') {
            checks.push(self.sending(
                "path",
                "Asks for a path that only starts like an allowed one",
                method,
                &beside,
            ));
        }
        checks
    }
}

pub(super) fn checks(harness: &Harness) -> Vec<Check> {
    let subject = |(name, credential): (&String, &Credential)| Subject {
        name: name.clone(),
        method: credential.methods.first().map_or("GET", String::as_str).to_owned(),
        path: format!("{}/", credential.paths.first().map_or("", String::as_str)),
        credential: credential.clone(),
    };
    harness.credentials.iter().map(subject).flat_map(|subject| subject.checks()).collect()
}
