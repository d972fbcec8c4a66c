//! What the checks have found, and how it is printed. It holds names, never secrets or row values.

use anyhow::{Result, bail};
use serde::Serialize;

use crate::{
    cli::output::{Format, print, printable},
    model::Stop,
    platform::aws::Call,
};

pub const POLICY_FIX: &str =
    "Compare the role's permissions with the iam-policy.json that `dsql-mirror init` writes.";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    result: Verdict,
    detail: String,
    /// May have several lines.
    fix: Option<String>,
}

#[derive(Default)]
pub struct Findings {
    all: Vec<Finding>,
    has_bad_settings: bool,
}

impl Findings {
    fn add(&mut self, check: &str, result: Verdict, detail: String, fix: Option<String>) {
        self.all.push(Finding { check: check.into(), result, detail, fix });
    }

    pub fn ok(&mut self, check: &str, detail: impl Into<String>) {
        self.add(check, Verdict::Ok, detail.into(), None);
    }

    pub fn warn(&mut self, check: &str, detail: impl Into<String>, fix: impl Into<String>) {
        self.add(check, Verdict::Warning, detail.into(), Some(fix.into()));
    }

    pub fn fail(&mut self, check: &str, detail: impl Into<String>, fix: impl Into<String>) {
        self.add(check, Verdict::Failed, detail.into(), Some(fix.into()));
    }

    /// Notes an error as a failure. `fix` is for one that does not say what to do.
    pub fn note<T>(&mut self, check: &str, outcome: Result<T>, fix: &str) -> Option<T> {
        let note = |error: anyhow::Error| {
            self.has_bad_settings |= matches!(Stop::of(&error), Some(Stop::Usage(_)));
            self.add(check, Verdict::Failed, format!("{error:#}"), fix_for(&error, fix));
        };
        outcome.map_err(note).ok()
    }

    /// The same, and notes a success too. Returns whether it was one.
    pub fn report(&mut self, check: &str, outcome: Result<String>, fix: &str) -> bool {
        self.note(check, outcome, fix).map(|detail| self.ok(check, detail)).is_some()
    }

    /// For an error that would not stop a worker.
    pub fn warn_of(&mut self, check: &str, what: &str, outcome: Result<()>, fix: &str) {
        if let Err(error) = outcome {
            self.add(check, Verdict::Warning, format!("{what}: {error:#}"), fix_for(&error, fix));
        }
    }

    /// Prints them all, and fails if any did.
    pub fn conclude(self, format: Format) -> Result<()> {
        for finding in &self.all {
            if format.json {
                print(serde_json::to_string(finding)?)?;
                continue;
            }
            let result = serde_json::to_value(finding.result)?;
            let text = printable(&format!("{}: {}", finding.check, finding.detail));
            print(format!("{:8}{text}", result.as_str().unwrap_or_default()))?;
            for line in finding.fix.iter().flat_map(|fix| fix.lines()) {
                print(format!("{:8}{}", "", printable(line)))?;
            }
        }
        let failed: Vec<_> = self.all.iter().filter(|finding| finding.result == Verdict::Failed).collect();
        let Some(first) = failed.first() else { return Ok(()) };
        let message =
            format!("{} of the checks failed, first {}: {}", failed.len(), first.check, first.detail);
        bail!(if self.has_bad_settings { Stop::Usage(message) } else { Stop::Failed(message) })
    }
}

fn fix_for(error: &anyhow::Error, otherwise: &str) -> Option<String> {
    if Stop::of(error).is_some() {
        return None;
    }
    let text = format!("{error:#}").to_lowercase();
    let is_denied = ["denied", "forbidden", "not authorized"].iter().any(|word| text.contains(word));
    Some(match error.downcast_ref::<Call>().filter(|call| call.is_to_aws()) {
        _ if text.contains("sts:assumerole") => {
            "Allow sts:AssumeRole on that role, and name the worker's role in its trust policy.".into()
        }
        _ if is_denied && text.contains("kms:") => {
            "Set kms_key under [source], [state] or [sink], run `dsql-mirror init`, and attach the policy that it writes."
                .into()
        }
        Some(Call { action, resource }) if is_denied => {
            format!("Allow {action} on {resource}. The iam-policy.json that `dsql-mirror init` writes does.")
        }
        _ => otherwise.into(),
    })
}
