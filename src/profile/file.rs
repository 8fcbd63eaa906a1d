//! A profile as written, with source positions.

use crate::policy::syscalls::{Action, Refusal};
use serde::Deserialize;
use std::collections::BTreeMap;
use toml::{Spanned, Value};

pub(super) type Text = Spanned<String>;
pub(super) type Table = BTreeMap<Text, Spanned<Value>>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Profile {
    pub(super) version: Option<Spanned<i64>>,
    pub(super) extends: Option<Text>,
    pub(super) description: Option<String>,
    pub(super) run: Run,
    pub(super) compile: Option<Spanned<Compile>>,
    pub(super) filesystem: Filesystem,
    pub(super) network: Network,
    pub(super) syscalls: Syscalls,
    pub(super) limits: Table,
    pub(super) verify: Verify,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [run] table")]
pub(super) struct Run {
    pub(super) interpreter: Option<Text>,
    pub(super) command: Option<Vec<Text>>,
    pub(super) env: BTreeMap<Text, String>,
    pub(super) cpu_count: Option<Spanned<i64>>,
    pub(super) posture: Option<Text>,
    pub(super) waive: Vec<Text>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [compile] table")]
pub(super) struct Compile {
    pub(super) command: Option<Vec<Text>>,
    pub(super) limits: Table,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [filesystem] table")]
pub(super) struct Filesystem {
    pub(super) read: Vec<Text>,
    pub(super) write: Vec<Text>,
    pub(super) execute: Vec<Text>,
    pub(super) read_if_present: Vec<Text>,
    pub(super) execute_if_present: Vec<Text>,
    pub(super) execute_scratch: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [network] table")]
pub(super) struct Network {
    pub(super) allow: Vec<Text>,
    pub(super) loopback: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [syscalls] table")]
pub(super) struct Syscalls {
    pub(super) default: Option<Refusal>,
    pub(super) errno: Option<Spanned<Value>>,
    pub(super) allow: Vec<Text>,
    pub(super) deny: Vec<Text>,
    pub(super) quiet: Vec<Text>,
    pub(super) rule: Vec<Rule>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[syscalls.rule]] table")]
pub(super) struct Rule {
    pub(super) name: Text,
    #[serde(default)]
    pub(super) args: Table,
    #[serde(default)]
    pub(super) action: Action,
    pub(super) errno: Option<Spanned<Value>>,
    #[serde(default)]
    pub(super) widen: bool,
    pub(super) reason: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [verify] table")]
pub(super) struct Verify {
    pub(super) accept: BTreeMap<Text, String>,
}

/// One entry of `profiles/groups.toml`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Group {
    pub(super) reason: String,
    /// Names separated by white space.
    #[serde(default)]
    pub(super) syscalls: String,
    #[serde(default)]
    pub(super) rule: Vec<Rule>,
}
