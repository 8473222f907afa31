//! What the experiment reports.

/// What the controller is doing, for the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::limit) enum Mode {
    #[default]
    Watching,
    AwaitingFirstAnswer,
    Calibrating,
    Silence,
    Outage,
}

/// How a refusal was interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    /// It is not attributed to the pace.
    Unrelated,
    Pace,
    /// It is attributed to the pace, and has slowed the host.
    Step,
}

impl Finding {
    pub(super) fn pace_if(is_pace: bool) -> Self {
        if is_pace { Self::Pace } else { Self::Unrelated }
    }
}
