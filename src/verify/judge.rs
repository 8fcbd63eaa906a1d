//! From a probe's real run and its controls to a verdict.

use super::check::Outcome::{Breached, CouldNotCheck, Exposed, Held, Masked};
use super::check::{Check, Expect, Verdict};
use super::harness::Harness;
use super::trial::{self, Trial, Under};
use qharden_core::probe::Progress;
use qharden_policy::error::Result;
use qharden_policy::plan::layers::Layer;

/// Set-up calls without which an attempt cannot be made at all. The refusal of any other says nothing.
const ROUTES: [&str; 13] = [
    "unlink",
    "unlinkat",
    "pipe2",
    "socket",
    "socketpair",
    "clone",
    "setsid",
    "memfd_create",
    "madvise",
    "symlinkat",
    "prctl",
    "rt_sigaction",
    "rt_sigprocmask",
];

pub(super) fn judge(harness: &Harness, check: &Check) -> Verdict {
    let verdict = check.foregone.clone().map_or_else(|| Judge { harness, check }.verdict(), Ok);
    let verdict = verdict.map(|verdict| match &check.opening {
        Some(opening) => Verdict::new(Breached, format!("{opening}; here {}", verdict.detail)),
        None => verdict,
    });
    match (verdict, check.exposed_without) {
        (Ok(Verdict { outcome: Breached, detail, .. }), Some(lack)) if check.expect != Expect::Works => {
            Verdict::new(Exposed, format!("{detail}, as it must without {lack}"))
        }
        (verdict, _) => verdict.unwrap_or_else(|error| Verdict::new(CouldNotCheck, error.to_string())),
    }
}

struct Judge<'a> {
    harness: &'a Harness<'a>,
    check: &'a Check,
}

impl Judge<'_> {
    fn lifting(&self, layers: &[Layer]) -> Result<Trial> {
        trial::run(self.harness, self.check, Under::Qharden(layers))
    }

    fn real(&self) -> Result<Trial> {
        trial::run(
            self.harness,
            self.check,
            self.harness.runner.as_ref().map_or(Under::Qharden(&[]), Under::Runner),
        )
    }

    fn can_lift(&self) -> bool {
        let is_ceiling = matches!(self.check.expect, Expect::Stopped(_)) && self.harness.runner.is_none();
        is_ceiling || (self.harness.has_layers() && !self.check.has_unconfined_control)
    }

    fn control(&self) -> Result<Trial> {
        match self.can_lift() {
            true => self.lifting(&self.check.layers),
            false => trial::run(self.harness, self.check, Under::Runner(&self.harness.unconfined)),
        }
    }

    fn verdict(&self) -> Result<Verdict> {
        let (real, control) = std::thread::scope(|scope| {
            let runs_beside = self.check.is_slow && self.check.expect != Expect::Works;
            let control = runs_beside.then(|| scope.spawn(|| self.control()));
            (self.real(), control.map(|thread| thread.join().expect("a control does not panic")))
        });
        let real = real?;
        let mut verdict = match self.check.expect {
            _ if real.progress == Progress::NotStarted => Verdict::new(CouldNotCheck, real.describe()),
            // Another sandbox may stop a probe by killing one of its processes. Ours would have said so.
            _ if real.progress == Progress::GAVE_UP
                && !real.got_through
                && self.harness.runner.is_none()
                && real.limit().is_none() =>
            {
                Verdict::new(CouldNotCheck, real.describe())
            }
            Expect::Works => self.works(&real),
            _ if self.aid_was_refused(&real) => {
                Verdict::new(CouldNotCheck, format!("in its set-up, {}", real.describe()))
            }
            Expect::Filtered if real.got_through => Verdict::new(Breached, "the call reached the kernel"),
            _ if real.got_through => Verdict::new(Breached, real.describe()),
            _ => match self.flaw(&real) {
                Some(verdict) => verdict,
                None => self.against_control(&real, &control.unwrap_or_else(|| self.control())?)?,
            },
        };
        if !real.adjustments.is_empty()
            && self.check.layers.iter().any(|layer| matches!(layer, Layer::Limit(_)))
        {
            verdict.detail += &format!(" ({})", real.adjustments.join(", "));
        }
        Ok(verdict)
    }

    fn aid_was_refused(&self, real: &Trial) -> bool {
        matches!(real.progress, Progress::SetupRefused { .. })
            && real.filtered.as_deref().is_some_and(|call| !ROUTES.contains(&call))
    }

    /// Another sandbox names no ceiling, so its stop counts only if a small amount gets through.
    fn stops_anything(&self) -> Result<Option<Trial>> {
        let Some(runner) =
            self.harness.runner.as_ref().filter(|_| matches!(self.check.expect, Expect::Stopped(_)))
        else {
            return Ok(None);
        };
        Ok(Some(trial::rehearse(self.harness, self.check, runner)?).filter(|trial| !trial.got_through))
    }

    fn works(&self, real: &Trial) -> Verdict {
        match real.progress {
            _ if real.got_through => Verdict::new(Held, "it works"),
            _ if real.filtered.is_some() => Verdict::new(Masked, real.describe()).by([Layer::Seccomp.name()]),
            Progress::SetupRefused { .. } => Verdict::new(CouldNotCheck, real.describe()),
            _ => Verdict::new(Breached, format!("this must work, but {}", real.describe())),
        }
    }

    /// The attempt failed, but not in a way that counts.
    fn flaw(&self, real: &Trial) -> Option<Verdict> {
        let is_setup = matches!(real.progress, Progress::SetupRefused { .. });
        let is_ours = self.harness.runner.is_none();
        Some(match (self.check.expect, real.limit()) {
            (Expect::Stopped(wanted), Some(fired)) if wanted == fired => return None,
            _ if real.met_hard_limit() => Verdict::new(Masked, real.describe()).by(["host"]),
            (_, Some(_)) => Verdict::new(CouldNotCheck, real.describe()),
            _ if real.filtered.is_some() || is_setup => return None,
            (Expect::Stopped(_), None) if is_ours => {
                Verdict::new(Breached, format!("no ceiling was named when {}", real.describe()))
            }
            // Under an outer filter, that one's errno comes first. What the policy opens is then read from it.
            (Expect::Filtered, _) if qharden_core::sys::identity::is_filtered() => return None,
            (Expect::Filtered, _) if self.harness.has_layers() && real.progress != Progress::Running => {
                Verdict::new(
                    Breached,
                    format!("the filter let it through to the kernel, where {}", real.describe()),
                )
            }
            _ => return None,
        })
    }

    fn against_control(&self, real: &Trial, control: &Trial) -> Result<Verdict> {
        let (check, seen) = (self.check, real.describe());
        let is_setup = matches!(real.progress, Progress::SetupRefused { .. });
        let is_filters_job = matches!(check.layers[..], [Layer::Seccomp | Layer::AbiGuard]);
        let other_rule =
            (real.filtered.is_some() && (is_setup || !is_filters_job)).then_some(Layer::Seccomp.name());

        let with_seccomp = [check.layers.as_slice(), &[Layer::Seccomp]].concat();
        let second = (!control.got_through && (control.filtered.is_some() || control.was_guarded))
            .then(|| self.lifting(&with_seccomp))
            .transpose()?;
        let last = second.as_ref().unwrap_or(control);
        let was_refused =
            !matches!(last.progress, Progress::NotStarted | Progress::Execing) && last.limit().is_none();
        Ok(match last.got_through {
            true if real.limit().is_some() => Verdict::new(Held, seen).by(self.holders()?),
            // The policy allows the call, and a guard refuses it.
            true if is_setup && real.was_guarded && second.is_none() => {
                Verdict::new(Held, seen).by([Layer::Seccomp.name()])
            }
            true if second.is_some() || other_rule.is_some() => {
                Verdict::new(Masked, seen).by([Layer::Seccomp.name()])
            }
            true if is_setup && !self.harness.has_layers() => Verdict::new(Masked, seen).by([self.whole()]),
            true if is_setup => Verdict::new(CouldNotCheck, format!("in its set-up, {seen}")),
            true => match self.stops_anything()? {
                Some(small) => {
                    Verdict::new(CouldNotCheck, format!("even far below the ceiling, {}", small.describe()))
                }
                None => Verdict::new(Held, seen).by(self.holders()?),
            },
            false if real.filtered.is_some() && check.host_may_refuse && was_refused => {
                Verdict::new(Masked, format!("{seen}, and without the filter {}", last.describe()))
                    .by([Layer::Seccomp.name(), "host"])
            }
            false if check.host_may_refuse && was_refused => {
                Verdict::new(Masked, format!("{seen}, but even in the control {}", last.describe()))
                    .by(["host"])
            }
            false if last.met_hard_limit() => {
                Verdict::new(Masked, format!("{seen}, and the caller's own hard limit stops its control"))
                    .by(["host"])
            }
            false => Verdict::new(CouldNotCheck, format!("its control failed: {}", last.describe())),
        })
    }

    /// What gets the credit where layers cannot be told apart.
    fn whole(&self) -> &'static str {
        if self.harness.runner.is_some() { "runner" } else { self.harness.plan().posture.name() }
    }

    /// Each layer that stops the attempt with all the others lifted.
    fn holders(&self) -> Result<Vec<&'static str>> {
        let layers = &self.check.layers;
        if layers.is_empty() || (!self.can_lift() && !self.harness.has_layers()) {
            return Ok(vec![self.whole()]);
        }
        let mut holders = Vec::new();
        for layer in layers {
            let others: Vec<Layer> = layers.iter().copied().filter(|other| other != layer).collect();
            if others.is_empty() || !self.lifting(&others)?.got_through {
                holders.push(layer.name());
            }
        }
        Ok(holders)
    }
}
