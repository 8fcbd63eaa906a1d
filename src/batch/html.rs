//! A batch as one page that needs nothing else. All text reaches it as JSON, and is shown as text.

use super::record::{MEASURED, Record};
use super::summary::Summary;
use crate::task::id_text;
use qharden_policy::text::printable;
use serde_json::json;

const KEPT_CHARACTERS: usize = 400;

#[derive(Default)]
pub(crate) struct Page {
    rows: Vec<String>,
}

fn ending(text: &str) -> String {
    let start = text.char_indices().rev().nth(KEPT_CHARACTERS - 1).map_or(0, |(at, _)| at);
    format!("{}{}", if start > 0 { "…" } else { "" }, printable(&text[start..]))
}

impl Page {
    pub(crate) fn add(&mut self, record: &Record) {
        let report = &record.report;
        let row = json!({
            "id": printable(&id_text(&record.id)),
            "status": report.status,
            "limit": report.limit.as_ref().map(|breach| breach.name),
            "wall": report.usage.wall_ms,
            "cpu": report.usage.cpu_ms,
            "memory": report.usage.peak_memory_bytes,
            "used": MEASURED.map(|limit| record.used.get(&limit)),
            "message": report.message.as_deref().map(printable),
            "stdout": ending(&record.stdout),
            "stderr": ending(&record.stderr),
        });
        self.rows.push(row.to_string());
    }

    pub(crate) fn render(&self, summary: &Summary) -> String {
        let data = format!(
            "{{\"summary\":{},\"limits\":{},\"rows\":[{}]}}",
            json!(summary.lines()),
            json!(MEASURED),
            self.rows.join(",")
        );
        include_str!("page.html").replacen("DATA", &data.replace('<', "\\u003c"), 1)
    }
}
