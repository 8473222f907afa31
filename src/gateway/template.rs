//! Templates for the proxy username and password.

use std::{iter::Peekable, ops::RangeInclusive, str::CharIndices, sync::LazyLock, time::Duration};

use super::login::Login;
use crate::{SessionId, identity::lease::DEFAULT_TTL};

/// Shorter ids would make two sessions share an exit too often.
const MIN_SESSION_LENGTH: usize = 4;
const HEX_LENGTHS: RangeInclusive<usize> = MIN_SESSION_LENGTH..=24;
/// Any 18 digits fit a signed 64-bit number.
const DECIMAL_LENGTHS: RangeInclusive<usize> = MIN_SESSION_LENGTH..=18;
/// Deeper than any real format. It bounds the parser's recursion.
const MAX_DEPTH: usize = 8;

/// Shifter's format, which applies if neither template is set.
const DEFAULT_USERNAME: &str = "customer-{account}[-country-{country}][-region-{region}]\
    [-city-{city}][-asn-{asn}][-sid-{session}][-ttl-{ttl}][-strict-{strict}]";
/// The words that start a flag in [`DEFAULT_USERNAME`].
const DEFAULT_FLAGS: [&str; 7] = ["country", "region", "city", "asn", "sid", "ttl", "strict"];

/// The templates that the user has set.
#[derive(Clone, Debug, Default)]
pub(crate) struct Templates {
    pub(crate) username: Option<Template>,
    pub(crate) password: Option<Template>,
}

#[derive(Clone, Debug)]
pub(crate) struct Template(Vec<Part>);

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Value(Field, Style),
    /// The first alternative whose values are all there is written.
    Optional(Vec<Vec<Part>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Account,
    Password,
    Country,
    Region,
    City,
    Asn,
    Session,
    Ttl,
    Strict,
}

const FIELDS: [(&str, Field); 9] = [
    ("account", Field::Account),
    ("password", Field::Password),
    ("country", Field::Country),
    ("region", Field::Region),
    ("city", Field::City),
    ("asn", Field::Asn),
    ("session", Field::Session),
    ("ttl", Field::Ttl),
    ("strict", Field::Strict),
];

#[derive(Clone, Copy, Debug, Default)]
struct Style {
    upper: bool,
    compact: bool,
    digits: bool,
    length: Option<usize>,
    unit: Option<Duration>,
}

impl Templates {
    /// Returns the username and the password, or what the lease has that they cannot express.
    pub(super) fn write(
        &self,
        login: &Login<'_>,
        by_address: ByAddress,
    ) -> Result<(String, String), String> {
        let account_alone = [Part::Value(Field::Account, Style::default())];
        let password_alone = [Part::Value(Field::Password, Style::default())];
        let username_parts = match (&self.username, &self.password) {
            (Some(Template(parts)), _) => parts,
            (None, Some(_)) => &account_alone[..],
            (None, None) => default_username(login.account())?,
        };
        let password_parts = match &self.password {
            Some(Template(parts)) => parts,
            None => &password_alone[..],
        };

        let mut written = Vec::new();
        let mut username = String::new();
        let mut password = String::new();
        write(username_parts, login, &mut username, &mut written)?;
        write(password_parts, login, &mut password, &mut written)?;
        if let Some(name) = by_address.unexpressed(login, &written) {
            return Err(format!(
                "the gateway's templates cannot express this lease's `{name}`"
            ));
        }
        Ok((username, password))
    }
}

/// Returns the default template, unless the account holds one of its flags, which would override
/// the lease unseen.
fn default_username(account: &str) -> Result<&'static [Part], String> {
    static TEMPLATE: LazyLock<Result<Template, String>> =
        LazyLock::new(|| Template::username(DEFAULT_USERNAME));
    let account = account.strip_prefix("customer-").unwrap_or(account);
    let mut words = account.split('-').skip(1);
    if let Some(flag) = words.find(|word| DEFAULT_FLAGS.contains(word)) {
        return Err(format!(
            "the account holds the flag `-{flag}`: ask for that with a Lease"
        ));
    }
    Ok(&TEMPLATE.as_ref()?.0)
}

fn write(
    parts: &[Part],
    login: &Login<'_>,
    out: &mut String,
    written: &mut Vec<Field>,
) -> Result<(), String> {
    for part in parts {
        match part {
            Part::Text(text) => out.push_str(text),
            Part::Value(field, style) => {
                let Some(value) = field.value(*style, login) else {
                    let name = field.name();
                    return Err(format!(
                        "the gateway's templates need a lease with `{name}`"
                    ));
                };
                // Dashboards often show the account with its prefix already on.
                if *field == Field::Account && value.starts_with(out.as_str()) {
                    out.clear();
                }
                out.push_str(&value);
                written.push(*field);
            }
            Part::Optional(alternatives) => {
                let is_there = |part: &Part| match part {
                    Part::Value(field, style) => field.value(*style, login).is_some(),
                    Part::Text(_) | Part::Optional(_) => true,
                };
                if let Some(parts) = alternatives.iter().find(|it| it.iter().all(is_there)) {
                    write(parts, login, out, written)?;
                }
            }
        }
    }
    Ok(())
}

impl Field {
    fn name(self) -> &'static str {
        let entry = FIELDS.iter().find(|(_, field)| *field == self);
        entry.map_or("", |(name, _)| name)
    }

    /// Whether leaving this field out would change what the lease means.
    fn is_asked_for(self, login: &Login<'_>) -> bool {
        match self {
            Self::Account | Self::Password => false,
            Self::Ttl => (login.lease().get_ttl()).is_some_and(|ttl| ttl != DEFAULT_TTL),
            _ => self.value(Style::default(), login).is_some(),
        }
    }

    fn value(self, style: Style, login: &Login<'_>) -> Option<String> {
        let lease = login.lease();
        let mut value = match self {
            Self::Account => login.account().to_owned(),
            Self::Password => login.expose_password().to_owned(),
            Self::Country => lease.get_country()?.to_owned(),
            Self::Region => login.region_slug()?.to_owned(),
            Self::City => login.city_slug()?.to_owned(),
            Self::Asn => lease.get_asn()?.to_string(),
            Self::Session => session(login.session()?, style),
            Self::Ttl => {
                let unit = style.unit.unwrap_or(Duration::from_secs(1));
                let count = lease.get_ttl()?.as_nanos().div_ceil(unit.as_nanos());
                count.to_string()
            }
            Self::Strict => lease.is_strict().then_some("true")?.to_owned(),
        };
        if style.compact {
            value.retain(|c| c != '_');
        }
        if style.upper {
            value.make_ascii_uppercase();
        }
        Some(value)
    }

    /// Applies the option `name` to `style`, or returns the options that this field has.
    fn apply(self, name: &str, style: &mut Style) -> Result<(), &'static str> {
        match (self, name) {
            (Self::Country | Self::Region | Self::City, "upper") => style.upper = true,
            (Self::Region | Self::City, "compact") => style.compact = true,
            (Self::Session, "digits") => style.digits = true,
            (Self::Session, _) => {
                let length = name.parse().map_err(|_| "`digits`, or a length")?;
                style.length = Some(length);
            }
            (Self::Ttl, "seconds") => style.unit = None,
            (Self::Ttl, "minutes") => style.unit = Some(Duration::from_secs(60)),
            (Self::Ttl, "hours") => style.unit = Some(Duration::from_secs(3600)),
            (Self::Country, _) => return Err("`upper`"),
            (Self::Region | Self::City, _) => return Err("`upper` or `compact`"),
            (Self::Ttl, _) => return Err("`seconds`, `minutes` or `hours`"),
            _ => return Err("no option"),
        }
        Ok(())
    }
}

fn session(id: SessionId, style: Style) -> String {
    if !style.digits {
        let length = style.length.unwrap_or(*HEX_LENGTHS.end());
        return format!("{id:.length$}");
    }
    // It never starts with 0, so it keeps its length when it is read as a number.
    let length = style.length.unwrap_or(*DECIMAL_LENGTHS.end());
    let lowest = 10_u64.pow(length as u32 - 1);
    (lowest + id.to_u64() % (9 * lowest)).to_string()
}

impl Template {
    pub(crate) fn username(text: &str) -> Result<Self, String> {
        Parser::new(text, false).template()
    }

    pub(crate) fn password(text: &str) -> Result<Self, String> {
        let template = Parser::new(text, true).template()?;
        let is_password = |part: &Part| matches!(part, Part::Value(Field::Password, _));
        if !template.0.iter().any(is_password) {
            let why = "the password template must have `{password}`, outside any `[…]`, where the \
                password goes";
            return Err(why.to_owned());
        }
        Ok(template)
    }
}

struct Parser<'a> {
    text: &'a str,
    rest: Peekable<CharIndices<'a>>,
    is_password: bool,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str, is_password: bool) -> Self {
        Self {
            text,
            rest: text.char_indices().peekable(),
            is_password,
        }
    }

    fn template(mut self) -> Result<Template, String> {
        let parts = self.parts(0)?;
        match self.rest.next() {
            Some((at, c)) => Err(self.mistake(at, &format!("`{c}` is outside any `[…]`"))),
            None if parts.is_empty() => Err(self.mistake(0, "it is empty")),
            None => Ok(Template(parts)),
        }
    }

    /// Reads up to the end, or up to a `|` or `]`.
    fn parts(&mut self, depth: usize) -> Result<Vec<Part>, String> {
        let mut parts = Vec::new();
        while let Some((at, c)) = self.rest.next_if(|(_, c)| !matches!(c, '|' | ']')) {
            match c {
                '[' => parts.push(self.optional(at, depth + 1)?),
                '{' => parts.push(self.value(at)?),
                '}' => return Err(self.mistake(at, "this `}` has no `{`")),
                _ => {
                    let c = self.literal(at, c)?;
                    match parts.last_mut() {
                        Some(Part::Text(text)) => text.push(c),
                        _ => parts.push(Part::Text(c.into())),
                    }
                }
            }
        }
        Ok(parts)
    }

    fn literal(&mut self, at: usize, c: char) -> Result<char, String> {
        let escaped = c == '\\';
        let c = if escaped {
            self.rest.next().map(|(_, c)| c)
        } else {
            Some(c)
        };
        let why = match c {
            None => "nothing follows this `\\`",
            Some(':') if !self.is_password => "a username cannot hold a colon",
            Some(c) if c.is_control() => "this is a line break or a control character",
            Some(c) if c.is_whitespace() && !escaped => {
                "this is a space; write `\\ ` if it is meant"
            }
            Some(c) => return Ok(c),
        };
        Err(self.mistake(at, why))
    }

    fn optional(&mut self, start: usize, depth: usize) -> Result<Part, String> {
        if depth > MAX_DEPTH {
            return Err(self.mistake(start, "the brackets nest too deeply"));
        }
        let mut alternatives = Vec::new();
        loop {
            let parts = self.parts(depth)?;
            let Some((_, end)) = self.rest.next() else {
                return Err(self.mistake(start, "this `[` has no `]`"));
            };
            let is_fallback = end == ']' && !alternatives.is_empty();
            if !is_fallback && !parts.iter().any(|part| matches!(part, Part::Value(..))) {
                let why = "this part has no `{value}` of its own, so it would never be left out";
                return Err(self.mistake(start, why));
            }
            alternatives.push(parts);
            if end == ']' {
                return Ok(Part::Optional(alternatives));
            }
        }
    }

    fn value(&mut self, start: usize) -> Result<Part, String> {
        let end = self.rest.find(|(_, c)| matches!(c, '}' | '{' | '[' | ']'));
        let Some((end, '}')) = end else {
            return Err(self.mistake(start, "this `{` has no `}`"));
        };
        let mut words = self.text[start + 1..end].split(':');
        let name = words.next().unwrap_or_default();
        let Some((_, field)) = FIELDS.into_iter().find(|(known, _)| *known == name) else {
            let names = FIELDS.map(|(name, _)| name).join(", ");
            let why = format!("there is no such value; the values are: {names}");
            return Err(self.mistake(start, &why));
        };
        if field == Field::Password && !self.is_password {
            return Err(self.mistake(start, "the password does not belong in the username"));
        }

        let mut style = Style::default();
        for option in words {
            if let Err(options) = field.apply(option, &mut style) {
                return Err(self.mistake(start, &format!("`{name}` takes {options}")));
            }
        }
        let lengths = if style.digits {
            DECIMAL_LENGTHS
        } else {
            HEX_LENGTHS
        };
        if style.length.is_some_and(|it| !lengths.contains(&it)) {
            let (least, most) = lengths.into_inner();
            let why = format!("the length must be from {least} to {most}");
            return Err(self.mistake(start, &why));
        }
        Ok(Part::Value(field, style))
    }

    /// Describes a mistake at the byte `at`. A password template is not quoted, in case the
    /// password was pasted into it.
    fn mistake(&self, at: usize, why: &str) -> String {
        let column = self.text[..at].chars().count() + 1;
        if self.is_password {
            return format!("the password template, at character {column}: {why}");
        }
        let text = self.text;
        format!(
            "the username template, at character {column}: {why}\n  {text}\n  {:>column$}",
            "^"
        )
    }
}

/// The parts of a lease that the gateway's address expresses, so that the login need not.
#[derive(Clone, Copy, Default)]
pub(super) struct ByAddress {
    pub(super) country: bool,
    pub(super) session: bool,
}

impl ByAddress {
    /// The name of something that the lease asks for, and that is not `written` either.
    pub(super) fn unexpressed(self, login: &Login<'_>, written: &[Field]) -> Option<&'static str> {
        let is_expressed = |field| match field {
            _ if written.contains(&field) => true,
            Field::Country => self.country,
            Field::Session | Field::Ttl => self.session && !written.contains(&Field::Session),
            _ => false,
        };
        let mut asked = FIELDS
            .into_iter()
            .filter(|(_, field)| field.is_asked_for(login));
        asked
            .find(|(_, field)| !is_expressed(*field))
            .map(|(name, _)| name)
    }
}
