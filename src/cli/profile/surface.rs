//! `qharden profile surface`.

use super::{ForeignOptions, one_line, place_json, print_json};
use crate::cli::print;
use crate::review::Subject;
use crate::review::surface::{Opening, openings};
use qharden_policy::error::Result;
use qharden_policy::profile::surfaces::SURFACES;
use qharden_policy::tables::errno_name;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub(in crate::cli) struct Args {
    /// Built-in profiles, names in your config folder, or files, which may be another tool's
    #[arg(required = true, value_name = "PROFILE")]
    profiles: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    foreign: ForeignOptions,
}

/// For each profile, and in it for each surface.
type Columns = [Vec<Option<Opening>>];

pub(super) fn main(args: &Args) -> Result<u8> {
    let column = |reference: &PathBuf| openings(&Subject::load(reference, &args.foreign.setting())?);
    let columns = args.profiles.iter().map(column).collect::<Result<Vec<_>>>()?;
    if args.json { print_json(&document(args, &columns)) } else { print(&table(args, &columns)) }.map(|()| 0)
}

fn state(opening: Option<&Opening>) -> &'static str {
    opening.map_or("closed", |opening| if opening.is_whole { "open" } else { "partly" })
}

fn document(args: &Args, columns: &Columns) -> Value {
    let surfaces = SURFACES.iter().map(|surface| {
        let syscalls = BTreeSet::from_iter(surface.parts.iter().map(|part| part.syscall));
        json!({ "name": surface.name, "why": surface.why, "errno": surface.errno.map(errno_name), "syscalls": syscalls })
    });
    let profiles = args.profiles.iter().zip(columns).map(|(reference, column)| {
        let open = SURFACES.iter().zip(column).filter_map(|(surface, opening)| {
            let Opening { call, place, .. } = opening.as_ref()?;
            Some(json!({ "name": surface.name, "state": state(opening.as_ref()), "call": call, "place": place_json(place.as_ref()) }))
        });
        json!({ "profile": reference.to_string_lossy(), "reachable": Vec::from_iter(open) })
    });
    json!({ "schema": 1, "surfaces": Vec::from_iter(surfaces), "profiles": Vec::from_iter(profiles) })
}

fn table(args: &Args, columns: &Columns) -> String {
    let short = |path: &std::path::Path| one_line(path.file_name().unwrap_or(path.as_os_str()).display());
    let cell = |opening: &Option<Opening>| match opening.as_ref().and_then(|opening| opening.place.as_ref()) {
        Some(place) => format!(
            "{} ({}:{})",
            state(opening.as_ref()),
            short(place.file.as_ref().as_ref()),
            place.line_and_column().0
        ),
        None => state(opening.as_ref()).to_owned(),
    };
    let row = |first: &str, cells: Vec<String>, last: &str| {
        [vec![first.to_owned()], cells, vec![last.to_owned()]].concat()
    };
    let mut rows =
        vec![row("surface", args.profiles.iter().map(|path| short(path)).collect(), "why it matters")];
    for (at, surface) in SURFACES.iter().enumerate() {
        rows.push(row(surface.name, columns.iter().map(|column| cell(&column[at])).collect(), surface.why));
    }
    let count =
        |column: &Vec<Option<Opening>>| format!("{} of {}", column.iter().flatten().count(), SURFACES.len());
    rows.push(row("reachable", columns.iter().map(count).collect(), ""));
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}  ", width(at)));
        String::from_iter(cells).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
