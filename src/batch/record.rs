//! One task's result.

use crate::task::Task;
use qharden_policy::error::Error;
use qharden_policy::limits::Limit::{self, *};
use qharden_runtime::Outcome;
use qharden_runtime::report::Report;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;

/// The ceilings whose use is measured, and not only their breach.
pub(crate) const MEASURED: [Limit; 7] = [WallTime, CpuTime, Memory, Processes, OpenFiles, Disk, Output];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) id: Value,
    #[serde(flatten)]
    pub(crate) report: Report,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) meta: Value,
    /// Set only where a line of the input was no task that could run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) line: Option<u64>,
    /// The problem of HumanEval that this is a sample of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) task_id: Option<String>,
    pub(crate) language: Option<String>,
    /// For each ceiling, the share that was used.
    pub(crate) used: BTreeMap<Limit, f64>,
    /// Stopped by `wall_time` with little CPU time, on a busy host.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) starved: bool,
    /// A digest of all that the operator chose for this language, which a resumed batch must share.
    pub(crate) settings: Option<String>,
    /// A digest of the task, or of the bad line and what was wrong with it.
    pub(crate) input: String,
}

impl Record {
    pub(super) fn of_bad_line(id: Value, meta: Value, line: u64, cause: &str) -> Self {
        let (stdout, stderr, task_id, language, used, starved, settings, input) = Default::default();
        let report = Report::of_error(&Error::input(format!("line {line}: {cause}")), None);
        Self {
            id,
            report,
            stdout,
            stderr,
            meta,
            line: Some(line),
            task_id,
            language,
            used,
            starved,
            settings,
            input,
        }
    }

    pub(crate) fn of_task(task: &Task, settings: Option<&str>) -> Self {
        Self {
            line: None,
            task_id: task.problem.clone(),
            language: Some(task.language.name().to_owned()),
            settings: settings.map(str::to_owned),
            input: task.digest(),
            ..Self::of_bad_line(task.id.clone(), task.meta.clone(), 0, "")
        }
    }

    pub(crate) fn with(self, outcome: Outcome) -> Self {
        let text = |bytes: Vec<u8>| {
            String::from_utf8(bytes)
                .unwrap_or_else(|mixed| String::from_utf8_lossy(mixed.as_bytes()).into_owned())
        };
        Self { report: outcome.report, stdout: text(outcome.stdout), stderr: text(outcome.stderr), ..self }
    }

    pub(super) fn failing(self, error: &Error) -> Self {
        Self { report: Report::of_error(error, None), ..self }
    }
}
