//! The `[gateway]` table, and those of `[[tiers]]`.

use std::path::{Path, PathBuf};

use http::{HeaderName, StatusCode};

use super::table::{Table, Value, header_name};
use crate::{
    Error, Gateway, Password,
    auth::tiers::check_name,
    gateway::{
        address::Given,
        cause::Meaning,
        endpoints::{Address, Endpoints},
        parse::{parse_account, parse_url},
        plan::Plan,
        template::Template,
    },
    settings::ensure,
};

const MEANINGS: [(&str, Meaning); 4] = [
    ("account", Meaning::Account),
    ("full", Meaning::Full),
    ("barred", Meaning::Barred),
    ("no_exit", Meaning::NoExit),
];

#[derive(Clone, Debug, Default)]
pub(crate) struct GatewayTable {
    endpoints: Option<Endpoints>,
    /// `login` is false.
    is_open: bool,
    allow_private: Option<bool>,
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
    max_cost: Option<f64>,
    price_per_gigabyte: Option<f64>,
}

#[derive(Clone, Debug)]
enum Source {
    Env(String),
    File(PathBuf),
}

/// A tier's name, and then the keys of `[gateway]`.
const TIER_KEYS: &[&str] = &[
    "name",
    "address",
    "direct",
    "allow_private",
    "login",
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
    "max_cost",
    "price_per_gigabyte",
];

impl Table for GatewayTable {
    const KEYS: &[&str] = TIER_KEYS.split_at(1).1;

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
            "address" | "direct" if self.endpoints.is_some() && value != Value::Bool(false) => {
                return Err("set `address` or `direct`, not both".to_owned());
            }
            "address" => self.endpoints = Some(endpoints(value)?),
            "direct" => {
                let direct = bool::try_from(value)?.then_some(Endpoints::Direct);
                self.endpoints = self.endpoints.take().or(direct);
            }
            "allow_private" => self.allow_private = Some(value.try_into()?),
            "login" => self.is_open = !bool::try_from(value)?,
            "max_cost" => self.max_cost = Some(value.try_into()?),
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
        let has_login = self.account.is_some() || self.password.is_some();
        ensure(
            !(has_login && self.needs_no_login()),
            "a gateway that is `direct`, or has `login = false`, takes no account or password",
        )?;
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
        if self.is_direct() {
            return Ok(self.apply(Gateway::direct()));
        }
        let gateway = Gateway::from_env_or(Given {
            endpoints: self.endpoints.clone(),
            is_open: self.is_open,
            account: self.account.clone(),
            password: self.password(),
        })?;
        Ok(self.apply(gateway))
    }

    /// Sets each of the table's keys on `gateway`.
    pub(super) fn apply(&self, mut gateway: Gateway) -> Gateway {
        if let Some(endpoints) = self.endpoints.clone() {
            gateway.endpoints = endpoints;
        }
        if self.needs_no_login() {
            gateway.account.clear();
            gateway.password = "".into();
        }
        gateway.allow_private = self.allow_private.unwrap_or(gateway.allow_private);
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

    /// Makes it direct, whatever else it says.
    pub(super) fn go_direct(&mut self, allow_private: bool) {
        *self = Self {
            endpoints: Some(Endpoints::Direct),
            allow_private: allow_private.then_some(true).or(self.allow_private),
            max_connections: self.max_connections,
            max_bytes: self.max_bytes,
            ..Self::default()
        };
    }

    fn is_direct(&self) -> bool {
        self.endpoints == Some(Endpoints::Direct)
    }

    fn needs_no_login(&self) -> bool {
        self.is_open || self.is_direct()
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
            max_cost: self.max_cost.or(base.max_cost),
            price_per_gigabyte: self.price_per_gigabyte.or(base.price_per_gigabyte),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct TierTable {
    pub(super) name: String,
    pub(super) gateway: GatewayTable,
}

impl Table for TierTable {
    const KEYS: &[&str] = TIER_KEYS;

    fn hint(key: &str) -> &'static str {
        GatewayTable::hint(key)
    }

    fn set(&mut self, key: &str, value: Value) -> Result<(), String> {
        match key {
            "name" => {
                self.name = value.text()?;
                check_name(&self.name)
            }
            "max_cost" => Err("it covers all tiers, so set it in [gateway]".to_owned()),
            _ => self.gateway.set(key, value),
        }
    }

    fn check(&self) -> Result<(), String> {
        let GatewayTable {
            endpoints,
            account,
            password,
            ..
        } = &self.gateway;
        ensure(!self.name.is_empty(), "a tier needs a `name`")?;
        ensure(
            endpoints.is_some(),
            "a tier needs an `address`, or `direct = true`",
        )?;
        ensure(
            account.is_some() == password.is_some(),
            "a tier needs both an `account` and its `password_env` or `password_file`, or neither",
        )
    }
}

impl TierTable {
    /// Nothing comes from the environment, whose login is another vendor's.
    pub(super) fn build(&self) -> Gateway {
        let open = match self.gateway.endpoints.clone() {
            Some(Endpoints::Direct) => Gateway::direct(),
            // `check` rules this out. With no address, it serves no lease.
            None => Gateway::open(Endpoints::Addresses(Vec::new())),
            Some(endpoints) => Gateway::open(endpoints),
        };
        self.gateway.apply(open)
    }
}

fn endpoints(value: Value) -> Result<Endpoints, String> {
    const EXPECTED: &str = "expected a URL in quotes, or a list of them";
    let urls = value.texts().map_err(|_| EXPECTED)?;
    let numbered = |(url, number): (&String, usize)| match urls.len() {
        1 => address(url),
        _ => address(url).map_err(|why| format!("number {number} of the list: {why}")),
    };
    let mut addresses = urls.iter().zip(1..).map(numbered);
    let mut endpoints = Endpoints::one(addresses.next().ok_or(EXPECTED)??);
    for address in addresses {
        endpoints.add(address?)?;
    }
    Ok(endpoints)
}

fn address(url: &str) -> Result<Address, String> {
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
