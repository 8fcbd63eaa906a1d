//! From the lines of the input to the tasks that have yet to run.

use super::profiles::Profiles;
use super::record::Record;
use crate::error::{Error, Result, describe};
use crate::task::humaneval::{self, Problems};
use crate::task::{self, Lines, Task};
use crate::text::quoted;
use serde_json::Value;
use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

/// Ids as digests, so that a long batch takes eight bytes for each.
#[derive(Default)]
struct Ids(HashSet<u64>, RandomState);

impl Ids {
    fn insert(&mut self, id: &Value) -> bool {
        self.0.insert(self.1.hash_one(task::id_text(id)))
    }

    fn remove(&mut self, id: &Value) -> bool {
        self.0.remove(&self.1.hash_one(task::id_text(id)))
    }
}

/// What already has a result.
#[derive(Default)]
pub(crate) struct Done {
    ids: Ids,
    bad_lines: HashSet<u64>,
}

impl Done {
    pub(crate) fn add(&mut self, record: &Record) {
        match record.line {
            Some(line) => self.bad_lines.insert(line),
            None => self.ids.insert(&record.id),
        };
    }
}

pub(crate) enum Entry {
    Task(Box<Task>),
    Bad(Box<Record>),
}

pub(crate) struct Intake<'a> {
    lines: Lines<'a>,
    problems: Problems,
    profiles: &'a Profiles,
    done: Done,
    seen: Ids,
}

impl<'a> Intake<'a> {
    pub(crate) fn new(lines: Lines<'a>, problems: Problems, profiles: &'a Profiles, done: Done) -> Self {
        Self { lines, problems, profiles, done, seen: Ids::default() }
    }

    fn entry(&mut self, number: u64, text: Result<Vec<u8>, String>) -> Entry {
        let object = text.and_then(|text| task::object_of(&text));
        let field = |key: &str| object.as_ref().ok().and_then(|object| object.get(key)).cloned();
        let (id, meta) =
            (field("id").or(field("task_id")).unwrap_or_default(), field("meta").unwrap_or_default());
        let task = object.and_then(|object| {
            if humaneval::is_one(&object) {
                self.problems.task(object)
            } else {
                Task::from_object(object, self.profiles.usual_language())
            }
        });
        let (id, cause) = match task {
            Ok(task) if !self.seen.insert(&task.id) => {
                (task.id.clone(), format!("an earlier line has the id {}", quoted(task::id_text(&task.id))))
            }
            Ok(task) => match self.profiles.objection(&task) {
                Some(cause) => (task.id, cause),
                None => return Entry::Task(task.into()),
            },
            Err(cause) => (id, cause),
        };
        Entry::Bad(Record::of_bad_line(id, meta, number, &cause).into())
    }
}

impl Iterator for Intake<'_> {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Result<Entry>> {
        loop {
            let (number, text) = match self.lines.next()? {
                Ok(line) => line,
                Err(cause) => {
                    return Some(Err(Error::input(format!("cannot read the tasks: {}", describe(cause)))));
                }
            };
            match self.entry(number, text) {
                Entry::Task(task) if self.done.ids.remove(&task.id) => {}
                Entry::Bad(_) if self.done.bad_lines.contains(&number) => {}
                entry => return Some(Ok(entry)),
            }
        }
    }
}
