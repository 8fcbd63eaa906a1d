//! HumanEval's problem and sample files, as tasks.

use super::{Language, Lines, Task, ending, id_text, object_of};
use qharden_policy::error::{Error, Result, describe};
use qharden_policy::text::quoted;
use serde_json::{Map, Value};
use std::collections::HashMap;
use std::path::Path;

type Object = Map<String, Value>;

#[derive(Clone)]
struct Problem {
    prompt: String,
    test: String,
}

#[derive(Default)]
pub(crate) struct Problems {
    known: HashMap<String, Problem>,
    /// How many samples of each have come so far.
    samples: HashMap<String, u64>,
}

fn take(object: &mut Object, key: &str) -> Option<String> {
    object.remove(key).and_then(|value| value.as_str().map(str::to_owned))
}

fn take_problem(object: &mut Object) -> Option<Problem> {
    let [prompt, test, entry_point] = ["prompt", "test", "entry_point"].map(|key| object.get(key)?.as_str());
    let problem = Problem { prompt: prompt?.to_owned(), test: format!("{}\ncheck({})", test?, entry_point?) };
    object.retain(|key, _| !["prompt", "test", "entry_point"].contains(&key.as_str()));
    Some(problem)
}

pub(crate) fn is_one(object: &Object) -> bool {
    object.contains_key("task_id") && !object.contains_key("code")
}

impl Problems {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let unreadable = |cause| {
            Error::input(format!("cannot read the problems in {}: {}", quoted(path), describe(cause)))
        };
        let mut problems = Self::default();
        for line in std::fs::File::open(path).and_then(Lines::new).map_err(unreadable)? {
            let (number, text) = line.map_err(unreadable)?;
            let entry = text.and_then(|text| object_of(&text)).and_then(|mut object| {
                let entry = object.get("task_id").map(id_text).zip(take_problem(&mut object));
                entry.ok_or("a problem has `task_id`, `prompt`, `test` and `entry_point`".to_owned())
            });
            problems.known.extend([
                entry.map_err(|cause| Error::input(format!("{}:{number}: {cause}", path.display())))?
            ]);
        }
        Ok(problems)
    }

    pub(crate) fn count(&self) -> usize {
        self.known.len()
    }

    /// A sample gets the id `TASK_ID#N`, unless the line has both its problem and an `id`. A problem by itself
    /// stands for its canonical solution.
    pub(crate) fn task(&mut self, mut object: Object) -> Result<Task, String> {
        let name = object.remove("task_id").as_ref().map(id_text).unwrap_or_default();
        let own_problem = take_problem(&mut object);
        let own_id = own_problem
            .as_ref()
            .and_then(|_| object.remove("id"))
            .filter(|id| id.is_string() || id.is_number());
        let problem =
            own_problem.or_else(|| self.known.get(&name).cloned()).ok_or_else(|| match self.known.len() {
                0 => "this looks like a sample of HumanEval; name its problems with --problems".to_owned(),
                _ => format!("the problems have no {}", quoted(&name)),
            })?;
        let canonical = take(&mut object, "canonical_solution").map(|body| problem.prompt.clone() + &body);
        let mut sample = |key: &str| match object.remove(key) {
            None => Ok(None),
            // The model gave nothing, which is a failure of its own and counts as one.
            Some(Value::Null) => Ok(Some("\n raise NotImplementedError('the sample is null')".to_owned())),
            Some(Value::String(text)) => Ok(Some(text)),
            Some(_) => Err(format!("{} must be a string", quoted(key))),
        };
        let sampled =
            sample("completion")?.map(|body| problem.prompt.clone() + &body).or(sample("solution")?);
        let id = match sampled {
            Some(_) => format!(
                "{name}#{}",
                self.samples.entry(name.clone()).and_modify(|count| *count += 1).or_insert(0)
            ),
            None => name.clone(),
        };
        let code = sampled.or(canonical).ok_or("a sample needs a `completion`, which is a string")?;
        // human-eval does not run a program as the main one, so a demonstration at its end is skipped.
        let code =
            if code.contains("__main__") { ending::starting_with("del __name__", &code) } else { code };
        Ok(Task {
            test: Some(problem.test),
            meta: if object.is_empty() { Value::Null } else { object.into() },
            problem: Some(name),
            ..Task::new(own_id.unwrap_or(id.into()), Language::Python, code)
        })
    }
}
