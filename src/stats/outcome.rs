//! How a request ended, after all of its attempts and redirects.

use crate::ErrorKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Ok,
    /// Its future was dropped.
    Cancelled,
    Failed(ErrorKind),
}

impl Outcome {
    pub(super) const COUNT: usize = 2 + ErrorKind::ALL.len();

    /// In the order of their indices.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let failures = ErrorKind::ALL.map(Self::Failed);
        [Self::Ok, Self::Cancelled].into_iter().chain(failures)
    }

    pub(super) fn index(self) -> usize {
        match self {
            Self::Ok => 0,
            Self::Cancelled => 1,
            Self::Failed(kind) => 2 + kind as usize,
        }
    }

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Cancelled => "cancelled",
            Self::Failed(kind) => kind.as_str(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome;

    #[test]
    fn each_outcome_has_its_own_index() {
        assert!(Outcome::all().map(Outcome::index).eq(0..Outcome::COUNT));
    }
}
