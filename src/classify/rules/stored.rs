//! A request's own rules, as a dead letter stores them. The docs of `dead_letter` describe the form.

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};

use super::{Rejects, Rule, Rules};
use crate::{Class, util::stored_bytes::StoredBytes};

/// A field that is absent is inherited from the host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StoredRules {
    #[serde(skip_serializing_if = "Option::is_none")]
    timeout: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_timeout: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_limit: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_response: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    head_only: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    signatures: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trust_eof: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    min_length: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    require: Option<Vec<StoredBytes>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reject: Option<Vec<StoredBytes>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    block_redirect: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Vec<(u16, String)>>,
    /// Whether it had a validator, which cannot be stored, or had cleared the host's.
    #[serde(skip_serializing_if = "Option::is_none")]
    validate: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    except_path: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_type: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gone: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limited: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logged_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lookalikes: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    also: Option<Vec<StoredRules>>,
}

impl StoredRules {
    pub(crate) fn lacks_validator(&self) -> bool {
        self.validate == Some(true) || self.also.iter().flatten().any(Self::lacks_validator)
    }
}

impl From<&Rules> for StoredRules {
    fn from(rules: &Rules) -> Self {
        let rules = rules.clone();
        let status = |(status, class): (StatusCode, Class)| (status.as_u16(), class.to_string());
        Self {
            timeout: rules.timeout.map(|time| time.as_secs_f64()),
            body_timeout: rules.body_timeout.map(|time| time.as_secs_f64()),
            body_limit: rules.body_limit,
            max_response: rules.max_response,
            head_only: rules.head_only,
            signatures: rules.signatures,
            trust_eof: rules.trust_eof,
            min_length: rules.min_length.map(|rule| rule.map_or(0, |it| it.test)),
            require: (rules.require)
                .map(|all| all.iter().map(|it| it.test.needle().into()).collect()),
            reject: (rules.reject)
                .map(|all| all.texts.iter().map(|it| it.test[..].into()).collect()),
            block_redirect: rules.block_redirect,
            status: rules
                .status
                .map(|all| all.into_iter().map(status).collect()),
            validate: rules.validate.map(|validator| validator.is_some()),
            path: rules.path,
            except_path: rules.except_path,
            content_type: rules.content_type,
            gone: rules.gone,
            limited: rules.limited,
            logged_out: rules.logged_out,
            lookalikes: rules.lookalikes,
            also: (rules.also).map(|sets| sets.iter().map(Self::from).collect()),
        }
    }
}

impl TryFrom<&StoredRules> for Rules {
    type Error = String;

    fn try_from(stored: &StoredRules) -> Result<Self, String> {
        let stored = stored.clone();
        let duration =
            |seconds: f64| Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        let mut rules = Self {
            timeout: stored.timeout.map(duration),
            body_timeout: stored.body_timeout.map(duration),
            body_limit: stored.body_limit,
            max_response: stored.max_response,
            head_only: stored.head_only,
            signatures: stored.signatures,
            trust_eof: stored.trust_eof,
            min_length: (stored.min_length).map(|bytes| (bytes > 0).then(|| Rule::new(bytes))),
            require: stored.require.as_ref().map(|_| Vec::new()),
            reject: stored.reject.as_ref().map(|_| Rejects::default()),
            block_redirect: stored.block_redirect,
            status: stored.status.map(read_statuses).transpose()?,
            validate: stored.validate.map(|_| None),
            path: stored.path,
            except_path: stored.except_path,
            content_type: stored.content_type,
            gone: stored.gone,
            limited: stored.limited,
            logged_out: stored.logged_out,
            lookalikes: stored.lookalikes,
            also: (stored.also)
                .map(|sets| sets.iter().map(Self::try_from).collect())
                .transpose()?,
        };
        for text in stored.require.iter().flatten() {
            rules = rules.require(text.decode()?);
        }
        for text in stored.reject.iter().flatten() {
            rules = rules.reject(text.decode()?);
        }
        Ok(rules)
    }
}

fn read_statuses(stored: Vec<(u16, String)>) -> Result<Vec<(StatusCode, Class)>, String> {
    let read = |(status, name): (u16, String)| {
        let class = Class::ALL.into_iter().find(|it| it.as_str() == name)?;
        Some((status.try_into().ok()?, class))
    };
    let statuses: Option<_> = stored.into_iter().map(read).collect();
    statuses.ok_or_else(|| "it has a bad `status` rule".to_owned())
}
