//! Counts an exit's failures, and decides when there have been too many.

use crate::{Class, Party, Scope, Verdict};

/// How many failures retire a session.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Retirement {
    /// Blocks with no Ok between them.
    pub(crate) blocks: u32,
    /// Transport failures in a row.
    pub(crate) failures: u32,
}

impl Default for Retirement {
    /// A blocked exit stays blocked, but any exit drops a connection now and then.
    fn default() -> Self {
        Self {
            blocks: 1,
            failures: 3,
        }
    }
}

/// The failures of one exit.
#[derive(Default)]
pub(super) struct Strikes {
    blocks: u32,
    failures: u32,
}

impl Strikes {
    /// Counts a verdict. Returns whether the exit is to be retired.
    pub(super) fn record(&mut self, verdict: &Verdict, retirement: Retirement) -> bool {
        match (verdict.scope, verdict.class) {
            (Scope::Exit, Class::Identity) => {
                self.blocks = self.blocks.saturating_add(1);
                self.blocks >= retirement.blocks
            }
            (Scope::Exit | Scope::Connection, _) => {
                self.failures = self.failures.saturating_add(1);
                self.failures >= retirement.failures
            }
            (_, Class::Ok) => {
                *self = Self::default();
                false
            }
            _ => {
                // The exit delivered a response, which ends a run of failures.
                if verdict.party == Party::Site && verdict.status.is_some() {
                    self.failures = 0;
                }
                false
            }
        }
    }

    pub(super) fn is_clean(&self) -> bool {
        self.blocks == 0 && self.failures == 0
    }
}

#[cfg(test)]
mod tests {
    use http::HeaderMap;

    use super::{Retirement, Strikes};
    use crate::{Scope, Verdict};

    fn answer(status: u16) -> Verdict {
        Verdict::of_head(status.try_into().unwrap(), &HeaderMap::new())
    }

    /// The position of the verdict that retires the exit.
    fn retired_by(verdicts: &[Verdict]) -> Option<usize> {
        let retirement = Retirement {
            blocks: 2,
            failures: 2,
        };
        let mut strikes = Strikes::default();
        verdicts
            .iter()
            .position(|verdict| strikes.record(verdict, retirement))
    }

    #[test]
    fn only_a_page_clears_blocks() {
        assert_eq!(retired_by(&[403, 404, 403].map(answer)), Some(2));
        assert_eq!(retired_by(&[403, 200, 403].map(answer)), None);
    }

    #[test]
    fn any_answer_ends_a_run_of_failures() {
        let reset = || Verdict::transport("reset");
        assert_eq!(retired_by(&[reset(), reset()]), Some(1));
        assert_eq!(retired_by(&[reset(), answer(503), reset()]), None);
    }

    #[test]
    fn a_block_that_is_put_down_to_the_pace_is_no_strike() {
        let paced = || answer(403).with_scope(Scope::Pace);
        assert_eq!(retired_by(&[paced(), paced(), paced()]), None);
    }
}
