//! Errors, sorted by what they stop and by what happens next.
//!
//! | scope | type | next |
//! |---|---|---|
//! | a record | [`super::DeadLetter`] | it is stored, and the rest go on |
//! | a table | [`Fault`] | it is tried again or paused, and the others go on |
//! | the worker | [`Outage`] | it waits |
//! | the worker | [`Stop`], or any other error that reaches the loop | it exits |

/// An error that trying again cannot mend. Its message says what will.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Stop {
    /// The operator must change the command, the settings or the schema.
    #[error("{0}")]
    Usage(String),
    /// The data needs attention.
    #[error("{0}")]
    Attention(String),
    #[error("{0}")]
    Failed(String),
    #[error("another worker has taken over this mirror, so this one stops")]
    Fenced,
}

impl Stop {
    pub fn of(error: &anyhow::Error) -> Option<&Self> {
        error.downcast_ref()
    }

    pub fn is_fenced(error: &anyhow::Error) -> bool {
        Self::of(error) == Some(&Self::Fenced)
    }

    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Failed(_) | Self::Fenced => 1,
            Self::Usage(_) => 2,
            Self::Attention(_) => 3,
        }
    }
}

/// A service does not answer, or says that it cannot just now.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Outage(pub anyhow::Error);

/// Why one table cannot go on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}")]
pub struct Fault {
    /// With the status to exit with, if it comes to that.
    pub cause: Stop,
    pub next: Next,
    /// None if the usual advice for `next` is all that there is.
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Retry,
    Pause,
    /// A pause that is expected, so a service stays up for the `resume` even if it has no other table.
    Hold,
    /// The trouble is the worker's after all.
    Exit,
}

impl Fault {
    pub fn pausing(cause: Stop) -> Self {
        Self { cause, next: Next::Pause, remedy: None }
    }

    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// For a command that ends with it, and has no `status` to say how a hold is lifted.
    pub fn to_stop(&self) -> Stop {
        match self.remedy.as_ref().filter(|_| self.next == Next::Hold) {
            Some(remedy) => Stop::Attention(format!("{}. {remedy}", self.cause)),
            None => self.cause.clone(),
        }
    }

    /// An error that is no [`Stop`] may pass, so the table is tried again.
    pub fn of(error: &anyhow::Error) -> Self {
        if let Some(fault) = error.downcast_ref::<Self>() {
            return fault.clone();
        }
        let message = format!("{error:#}");
        let (cause, next) = match Stop::of(error) {
            None => (Stop::Failed(message), Next::Retry),
            Some(Stop::Usage(_)) => (Stop::Usage(message), Next::Pause),
            Some(Stop::Attention(_)) => (Stop::Attention(message), Next::Pause),
            Some(Stop::Failed(_)) => (Stop::Failed(message), Next::Pause),
            Some(Stop::Fenced) => (Stop::Fenced, Next::Exit),
        };
        Self { cause, next, remedy: None }
    }
}
