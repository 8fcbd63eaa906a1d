//! A task: one line of the input of `learn` and `batch`.

mod lines;

pub(crate) use lines::Lines;

use crate::job::Job;
use crate::text::{quoted, suggest_or_list};
use serde_json::{Map, Value};

const KEYS: [&str; 9] =
    ["id", "code", "language", "test", "files", "stdin", "expected_stdout", "limits", "meta"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Language {
    /// Its built-in profile.
    pub(crate) profile: &'static str,
    pub(crate) file: &'static str,
}

const LANGUAGES: [(&[&str], Language); 6] = [
    (&["python", "python3", "py"], Language { profile: "python", file: "main.py" }),
    (&["javascript", "js", "node"], Language { profile: "node", file: "main.js" }),
    (&["bash", "shell", "sh"], Language { profile: "shell", file: "main.sh" }),
    (&["c"], Language { profile: "c", file: "main.c" }),
    (&["cpp", "c++"], Language { profile: "cpp", file: "main.cpp" }),
    (&["java"], Language { profile: "java", file: "Main.java" }),
];

impl Language {
    fn named(name: &str) -> Result<Self, String> {
        let found = LANGUAGES
            .iter()
            .find(|(names, _)| names.iter().any(|known| known.eq_ignore_ascii_case(name.trim())));
        found.map(|(_, language)| *language).ok_or_else(|| {
            format!(
                "unknown language {}{}",
                quoted(name),
                suggest_or_list(name, &LANGUAGES.map(|(names, _)| names[0]))
            )
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Task {
    /// A string or a number, as it was written.
    pub(crate) id: Value,
    pub(crate) language: Language,
    pub(crate) code: String,
    pub(crate) test: Option<String>,
    pub(crate) files: Vec<(String, String)>,
    pub(crate) stdin: Option<String>,
    pub(crate) expected_stdout: Option<String>,
}

/// The number 7 and the string "7" are one id.
pub(crate) fn id_text(id: &Value) -> String {
    id.as_str().map_or_else(|| id.to_string(), str::to_owned)
}

/// A line's object, or what the line is instead.
pub(crate) fn object_of(line: &[u8]) -> Result<Map<String, Value>, String> {
    match serde_json::from_slice(line) {
        Ok(Value::Object(object)) => Ok(object),
        _ if line.trim_ascii().starts_with(b"[") || line.trim_ascii() == b"{" => {
            Err("a task is one JSON object on one line; `jq -c '.[]'` converts an array".to_owned())
        }
        Ok(_) => Err("a task is a JSON object".to_owned()),
        Err(cause) => Err(format!("this is not JSON: {}", cause.to_string().replace("line 1 ", ""))),
    }
}

impl Task {
    pub(crate) fn from_object(mut object: Map<String, Value>) -> Result<Self, String> {
        object.retain(|_, value| !value.is_null());
        if let Some(key) = object.keys().find(|key| !KEYS.contains(&key.as_str())) {
            return Err(format!(
                "unknown key {}{}; your own data goes under `meta`",
                quoted(key),
                suggest_or_list(key, &KEYS)
            ));
        }
        let id = object.remove("id").filter(|id| id.is_string() || id.is_number());
        let files = match object.remove("files") {
            None => Map::new(),
            Some(Value::Object(files)) => files,
            Some(_) => return Err("`files` is an object of names and texts".to_owned()),
        };
        let as_text = |key: &str, value| match value {
            Value::String(text) => Ok(text),
            _ => Err(format!("{} must be a string", quoted(key))),
        };
        let mut text = |key: &str| object.remove(key).map(|value| as_text(key, value)).transpose();
        Ok(Self {
            id: id.ok_or("a task needs an `id`, a string or a number")?,
            language: Language::named(text("language")?.as_deref().unwrap_or("python"))?,
            code: text("code")?.ok_or("a task needs `code`")?,
            test: text("test")?,
            stdin: text("stdin")?,
            expected_stdout: text("expected_stdout")?,
            files: files
                .into_iter()
                .map(|(name, value)| as_text(&name, value).map(|text| (name, text)))
                .collect::<Result<_, _>>()?,
        })
    }

    /// The code, and the test after it.
    pub(crate) fn job(&self) -> Job {
        let program =
            self.test.as_ref().map_or_else(|| self.code.clone(), |test| format!("{}\n{test}\n", self.code));
        let mut job = Job::script(self.language.file, program);
        job.files.extend(self.files.iter().map(|(name, text)| (name.into(), text.clone().into())));
        self.stdin.iter().fold(job, |job, text| job.stdin(text.as_str()))
    }
}

/// Equal but for white space at the ends of lines and of the text.
pub(crate) fn is_same_output(actual: &[u8], expected: &[u8]) -> bool {
    fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
        text.trim_ascii_end().split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end)
    }
    lines(actual).eq(lines(expected))
}
