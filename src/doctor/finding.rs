//! What a check says. The names of the fields are those of `--output json`.

use std::fmt::Display;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Skipped,
    Failure,
    /// Also any status that only a newer driver knows.
    #[serde(other)]
    Warning,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// The check's id. A check may have several findings.
    pub id: String,
    pub status: Status,
    /// The driver that found this out about itself.
    pub driver: Option<String>,
    /// The node that found it, if that is another than the one that was asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The one thing that it is about: a path, a device, a node, a volume or a filesystem.
    pub subject: Option<String>,
    pub message: String,
    /// Every warning and every failure has one.
    pub fix: Option<String>,
}

impl Finding {
    pub fn about(self, subject: impl Display) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }

    pub fn into_warning(self) -> Self {
        Self { status: Status::Warning, ..self }
    }
}

/// A check, by its id. Scripts depend on the ids.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, message: impl Into<String>) -> Finding {
        let (id, message) = (self.0.into(), message.into());
        Finding { id, status: Status::Ok, driver: None, node: None, subject: None, message, fix: None }
    }

    pub fn skipped(self, why: impl Into<String>) -> Finding {
        Finding { status: Status::Skipped, ..self.ok(why) }
    }

    pub fn warning(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.failure(message, fix).into_warning()
    }

    pub fn failure(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { status: Status::Failure, fix: Some(fix.into()), ..self.ok(message) }
    }

    /// Stowage's errors give the cause, then a semicolon and the fix. `or_else` is for one that has no fix.
    pub fn failed_with(self, error: impl Display, or_else: &str) -> Finding {
        let text = error.to_string();
        let (cause, fix) = text.rsplit_once("; ").unwrap_or((&text, or_else));
        self.failure(cause, fix)
    }

    pub fn cannot_tell(self, error: impl Display) -> Finding {
        self.failed_with(format!("cannot tell: {error}"), "put that right, then run this again").into_warning()
    }

    /// Gives the findings, or one OK finding if there are none.
    pub fn ok_unless(self, findings: impl IntoIterator<Item = Finding>, message: impl Into<String>) -> Vec<Finding> {
        let findings: Vec<_> = findings.into_iter().collect();
        if findings.is_empty() { vec![self.ok(message)] } else { findings }
    }

    pub fn or_cannot_tell(self, outcome: Result<Vec<Finding>, impl Display>) -> Vec<Finding> {
        outcome.unwrap_or_else(|error| vec![self.cannot_tell(error)])
    }
}

pub fn skip_all(checks: &[Check], why: &str) -> Vec<Finding> {
    checks.iter().map(|check| check.skipped(why)).collect()
}

pub fn bytes(count: u64) -> impl Display {
    ByteSize(count).display().iec()
}

/// Quotes `text` for a command that the operator will paste.
pub fn shell_word(text: impl AsRef<std::ffi::OsStr>) -> String {
    shlex::try_quote(&text.as_ref().to_string_lossy()).map(Into::into).unwrap_or_default()
}
