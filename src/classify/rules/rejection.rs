use std::fmt;

use crate::Class;

/// A validator's reason to refuse a response. It becomes the verdict's rule.
///
/// ```
/// use tower_egress::{Class, Rejection};
///
/// let rejection = Rejection::blocked("no results");
/// assert_eq!((rejection.class(), rejection.rule()), (Class::Identity, "no results"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub(in crate::classify) class: Class,
    pub(in crate::classify) rule: String,
}

impl Rejection {
    /// Returns the class that the verdict will have.
    pub fn class(&self) -> Class {
        self.class
    }

    /// Returns the reason, which becomes the verdict's rule.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// The exit is blocked: [`Class::Identity`].
    pub fn blocked(why: impl fmt::Display) -> Self {
        Self {
            class: Class::Identity,
            rule: why.to_string(),
        }
    }

    /// The site asks to slow down: [`Class::Rate`]. The response's headers say for how long.
    pub fn rate(why: impl fmt::Display) -> Self {
        Self {
            class: Class::Rate,
            rule: why.to_string(),
        }
    }

    /// The same exit should try again: [`Class::Transient`].
    pub fn retry(why: impl fmt::Display) -> Self {
        Self {
            class: Class::Transient,
            rule: why.to_string(),
        }
    }

    /// No retry would help, as when the validator itself is out of date: [`Class::Terminal`].
    pub fn terminal(why: impl fmt::Display) -> Self {
        Self {
            class: Class::Terminal,
            rule: why.to_string(),
        }
    }
}
