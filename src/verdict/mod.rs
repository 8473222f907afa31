//! What an attempt's result means.

mod class;
pub(crate) mod failure;
mod judgement;
pub(crate) mod quota;

pub(crate) use self::judgement::{
    BY_STATUS, BY_STATUS_RULE, BodyRead, Defect, Disposition, NoiseOdds, Unfinished,
};
pub use self::{
    class::{Class, Party, Scope},
    judgement::Verdict,
};
