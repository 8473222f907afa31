//! The `[gateway]` table.

use std::path::{Path, PathBuf};

use http::{HeaderName, StatusCode};

use super::table::{Table, Value, header_name};
use crate::{
    Error, Gateway, Password,
    gateway::{
        address::{Given, Plan, parse_account, parse_url},
        cause::Meaning,
        template::Template,
    },
};

const MEANINGS: [(&str, Meaning); 4] = [
    ("account", Meaning::Account),
    ("full", Meaning::Full),
    ("barred", Meaning::Barred),
    ("no_exit", Meaning::NoExit),
];

#[derive(Clone, Debug, Default)]
pub(crate) struct GatewayTable {
    address: Option<http::Uri>,
    account: Option<String>,
    password: Option<Source>,
    username_template: Option<Template>,
    password_template: Option<Template>,
    error_headers: Vec<HeaderName>,
    exit_header: Option<HeaderName>,
    idle_expiry: Option<std::time::Duration>,
    status: Vec<(StatusCode, Meaning)>,
    max_connections: Option<usize>,
    wait_for_gateway: Option<std::time::Duration>,
    pub(super) max_bytes: Option<u64>,
    price_per_gigabyte: Option<f64>,
}

#[derive(Clone, Debug)]
enum Source {
    Env(String),
    File(PathBuf),
}

impl Table for GatewayTable {
    const KEYS: &[&str] = &[
        "address",
        "account",
        "password_env",
        "password_file",
        "username_template",
        "password_template",
        "error_headers",
        "exit_header",
        "idle_expiry",
        "status",
        "max_connections",
        "wait_for_gateway",
        "max_bytes",
        "price_per_gigabyte",
    ];

    fn hint(key: &str) -> &'static str {
        match key {
            "password" => {
                "The password is never in this file: set `password_env` or `password_file`. "
            }
            _ => "",
        }
    }

    fn set(&mut self, key: &str, value: Value) -> Result<(), String> {
        match key {
            "address" => self.address = Some(address(&value.text()?)?),
            "account" => {
                let account = parse_account(&value.text()?);
                self.account = Some(account.map_err(|error| error.to_string())?);
            }
            "password_env" | "password_file" if self.password.is_some() => {
                return Err("set `password_env` or `password_file`, not both".to_owned());
            }
            "password_env" => self.password = Some(Source::Env(variable_name(value.text()?)?)),
            "password_file" => self.password = Some(Source::File(value.text()?.into())),
            "username_template" => {
                self.username_template = Some(Template::username(&value.text()?)?)
            }
            "password_template" => {
                self.password_template = Some(Template::password(&value.text()?)?)
            }
            "error_headers" => self.error_headers = header_names(value)?,
            "exit_header" => self.exit_header = Some(header_name(&value.text()?)?),
            "idle_expiry" => self.idle_expiry = Some(value.try_into()?),
            "status" => self.status = meanings(value)?,
            "max_connections" => self.max_connections = Some(value.try_into()?),
            "wait_for_gateway" => self.wait_for_gateway = Some(value.try_into()?),
            "max_bytes" => self.max_bytes = Some(value.try_into()?),
            _ => self.price_per_gigabyte = Some(value.try_into()?),
        }
        self.plan(Plan::DEFAULT).check()
    }
}

impl GatewayTable {
    /// Makes a relative `password_file` relative to `folder`.
    pub(super) fn resolve_paths(&mut self, folder: &Path) {
        if let Some(Source::File(path)) = &mut self.password {
            *path = folder.join(&*path);
        }
    }

    /// The gateway of this table. The environment supplies any part of the login that it omits.
    pub(super) fn build(&self) -> Result<Gateway, Error> {
        let gateway = Gateway::from_env_or(Given {
            address: self.address.clone(),
            account: self.account.clone(),
            password: self.password(),
        })?;
        Ok(self.apply(gateway))
    }

    /// Sets each of the table's keys on `gateway`.
    pub(super) fn apply(&self, mut gateway: Gateway) -> Gateway {
        gateway.address = self.address.clone().unwrap_or(gateway.address);
        gateway.account = self.account.clone().unwrap_or(gateway.account);
        gateway.password = self.password().unwrap_or(gateway.password);
        gateway.plan = self.plan(gateway.plan);
        gateway.exit_header = self.exit_header.clone().or(gateway.exit_header);
        gateway.idle_expiry = self.idle_expiry.unwrap_or(gateway.idle_expiry);
        if let Some(template) = self.username_template.clone() {
            gateway.edit_templates(|templates| templates.username = Some(template));
        }
        if let Some(template) = self.password_template.clone() {
            gateway.edit_templates(|templates| templates.password = Some(template));
        }
        for name in &self.error_headers {
            gateway = gateway.error_header(name.clone());
        }
        for (status, meaning) in &self.status {
            gateway = gateway.status(*status, *meaning);
        }
        gateway
    }

    fn password(&self) -> Option<Password> {
        self.password.as_ref().map(|source| match source {
            Source::Env(name) => Password::env(name),
            Source::File(path) => Password::file(path),
        })
    }

    fn plan(&self, base: Plan) -> Plan {
        Plan {
            max_connections: self.max_connections.unwrap_or(base.max_connections),
            wait_for_gateway: self.wait_for_gateway.unwrap_or(base.wait_for_gateway),
            max_bytes: self.max_bytes.or(base.max_bytes),
            price_per_gigabyte: self.price_per_gigabyte.or(base.price_per_gigabyte),
        }
    }
}

fn address(url: &str) -> Result<http::Uri, String> {
    match parse_url(url).map_err(|error| error.to_string())? {
        (address, None) => Ok(address),
        _ => {
            Err("it holds a login; set `account`, and `password_env` or `password_file`".to_owned())
        }
    }
}

/// The value is not quoted in the error, since it may be the password itself.
fn variable_name(name: String) -> Result<String, String> {
    if name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Ok(name);
    }
    Err("expected the name of an environment variable, such as \"EGRESS_PASSWORD\"".to_owned())
}

fn header_names(value: Value) -> Result<Vec<HeaderName>, String> {
    let expected = |_| "expected a list of header names, such as [\"x-gateway-error\"]".to_owned();
    value
        .texts()
        .map_err(expected)?
        .into_iter()
        .map(|name| header_name(&name))
        .collect()
}

fn meanings(value: Value) -> Result<Vec<(StatusCode, Meaning)>, String> {
    let expected = || {
        let names = MEANINGS.map(|(name, _)| name).join(", ");
        format!(
            "expected error statuses and their meanings, such as {{ 466 = \"account\" }}; \
             the meanings are: {names}"
        )
    };
    let meanings = value.by_status(&MEANINGS).ok_or_else(expected)?;
    if meanings.iter().any(|(status, _)| status.as_u16() < 300) {
        return Err(expected());
    }
    Ok(meanings)
}
