//! Results as CSV: cells that no spreadsheet takes for a formula, and rows that read back for `--resume`.

use super::record::{MEASURED, Record};
use crate::task::id_text;
use qharden_policy::text::{escape_json, printable};
use serde_json::{Value, json};

/// Each column, and where it is in a result's JSON.
const COLUMNS: [(&str, &str); 23] = [
    ("id", "/id"),
    ("status", "/status"),
    ("exit_code", "/exit_code"),
    ("signal", "/signal"),
    ("limit", "/limit/name"),
    ("ceiling", "/limit/ceiling"),
    ("observed", "/limit/observed"),
    ("denials", "/denials"),
    ("wall_ms", "/usage/wall_ms"),
    ("cpu_ms", "/usage/cpu_ms"),
    ("peak_memory_bytes", "/usage/peak_memory_bytes"),
    ("message", "/message"),
    ("stdout", "/stdout"),
    ("stderr", "/stderr"),
    ("meta", "/meta"),
    ("line", "/line"),
    ("task_id", "/task_id"),
    ("language", "/language"),
    ("starved", "/starved"),
    ("posture", "/enforced/posture"),
    ("profile", "/profile/name"),
    ("settings", "/settings"),
    ("input", "/input"),
];
/// The last column: the id as JSON, which is exact where the first is made safe, and shows that the row is whole.
const KEY: &str = "key";

pub(super) fn header() -> Vec<String> {
    let shares = MEASURED.map(|limit| format!("used_{}", limit.key()));
    COLUMNS.iter().map(|(name, _)| (*name).to_owned()).chain(shares).chain([KEY.to_owned()]).collect()
}

fn cell(value: &Value) -> String {
    let text = printable(&if value.is_null() { String::new() } else { id_text(value) });
    let is_formula =
        !value.is_number() && text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with('\t');
    if is_formula { format!("'{text}") } else { text }
}

pub(super) fn cells(record: &Record) -> Vec<String> {
    let mut json = json!(record);
    json["denials"] =
        Vec::from_iter(record.report.denials.iter().map(|denial| denial.name.as_str())).join("; ").into();
    let plain = COLUMNS.iter().map(|(_, place)| cell(json.pointer(place).unwrap_or(&Value::Null)));
    let shares = MEASURED.iter().map(|limit| record.used.get(limit).map(f64::to_string).unwrap_or_default());
    plain.chain(shares).chain([escape_json(&json!([record.id, record.task_id]).to_string())]).collect()
}

/// As much of a result as a summary needs.
pub(super) fn record(row: &csv::StringRecord) -> Option<Record> {
    let names = header();
    let text =
        |name: &str| row.get(names.iter().position(|known| known == name)?).filter(|text| !text.is_empty());
    let number = |name: &str| text(name).and_then(|text| text.parse::<Value>().ok());
    let [id, task_id]: [Value; 2] = serde_json::from_str(text(KEY)?).ok()?;
    let denials = text("denials").into_iter().flat_map(|names| names.split("; "));
    let shares = MEASURED
        .iter()
        .filter_map(|limit| Some((limit.key().to_owned(), number(&format!("used_{}", limit.key()))?)));
    serde_json::from_value(json!({
        "schema": 1, "id": id, "task_id": task_id, "status": text("status"), "exit_code": number("exit_code"), "signal": text("signal"),
        "limit": text("limit").map(|name| json!({ "name": name, "ceiling": number("ceiling"), "observed": number("observed"), "certain": true })),
        "denials": Vec::from_iter(denials.map(|name| json!({ "kind": "", "name": name, "count": 1, "fix": "" }))),
        "usage": { "wall_ms": number("wall_ms"), "cpu_ms": number("cpu_ms"), "peak_memory_bytes": number("peak_memory_bytes") },
        "message": text("message"), "stdout": text("stdout").unwrap_or_default(), "stderr": text("stderr").unwrap_or_default(),
        "meta": null, "line": number("line"), "language": text("language"), "starved": text("starved").is_some(),
        "settings": text("settings"), "input": text("input"), "used": serde_json::Map::from_iter(shares),
    })).ok()
}
