//! Errors that trying again cannot mend. The pipeline retries every other error.

#[derive(Debug, Clone, thiserror::Error)]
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

    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Failed(_) | Self::Fenced => 1,
            Self::Usage(_) => 2,
            Self::Attention(_) => 3,
        }
    }
}
