//! A validated lease, from which a username and password are built.

use std::fmt;

use crate::{Lease, SessionId, util::text::slug};

/// ISO 3166-1 alpha-2, and `xk`, which gateways use for Kosovo.
const COUNTRIES: &str = "\
    ad ae af ag ai al am ao aq ar as at au aw ax az ba bb bd be bf bg bh bi bj bl bm bn bo bq br \
    bs bt bv bw by bz ca cc cd cf cg ch ci ck cl cm cn co cr cu cv cw cx cy cz de dj dk dm do dz \
    ec ee eg eh er es et fi fj fk fm fo fr ga gb gd ge gf gg gh gi gl gm gn gp gq gr gs gt gu gw \
    gy hk hm hn hr ht hu id ie il im in io iq ir is it je jm jo jp ke kg kh ki km kn kp kr kw ky \
    kz la lb lc li lk lr ls lt lu lv ly ma mc md me mf mg mh mk ml mm mn mo mp mq mr ms mt mu mv \
    mw mx my mz na nc ne nf ng ni nl no np nr nu nz om pa pe pf pg ph pk pl pm pn pr ps pt pw py \
    qa re ro rs ru rw sa sb sc sd se sg sh si sj sk sl sm sn so sr ss st sv sx sy sz tc td tf tg \
    th tj tk tl tm tn to tr tt tv tw tz ua ug um us uy uz va vc ve vg vi vn vu wf ws xk ye yt za \
    zm zw";

/// The input from which a [grammar](crate::Gateway::grammar) builds a username and password.
///
/// The lease has been checked: its country is a real code, and its places have slugs.
pub struct Login<'a> {
    account: &'a str,
    password: &'a str,
    lease: &'a Lease,
    region: Option<String>,
    city: Option<String>,
    pub(crate) session: Option<SessionId>,
}

impl<'a> Login<'a> {
    pub(crate) fn new(
        account: &'a str,
        password: &'a str,
        lease: &'a Lease,
    ) -> Result<Self, String> {
        match lease.get_country() {
            Some("uk") => return Err("country \"uk\" is no ISO 3166 code: write \"gb\"".into()),
            Some(code) if !is_country(code) => {
                return Err(format!("country {code:?} is no two-letter ISO 3166 code"));
            }
            _ => {}
        }
        if lease.get_ttl().is_some_and(|ttl| ttl.is_zero()) {
            return Err("a sticky lease's ttl must be above zero".into());
        }
        if lease.get_max_uses() == Some(0) {
            return Err("a pooled lease's `max_uses` must be at least 1".into());
        }
        let region = lease
            .get_region()
            .map(|name| slug("region", name))
            .transpose()?;
        let city = lease
            .get_city()
            .map(|name| slug("city", name))
            .transpose()?;
        Ok(Self {
            account,
            password,
            lease,
            region,
            city,
            session: None,
        })
    }

    /// Returns the account's name.
    pub fn account(&self) -> &str {
        self.account
    }

    /// Returns the current password. Keep it out of logs and errors.
    pub fn expose_password(&self) -> &str {
        self.password
    }

    /// Returns the request's lease. In place of a pooled one, it is the sticky lease that was lent.
    pub fn lease(&self) -> &Lease {
        self.lease
    }

    /// Returns the lease's region in lower-case ASCII, with `_` between words: `ile_de_france`.
    pub fn region_slug(&self) -> Option<&str> {
        self.region.as_deref()
    }

    /// Returns the lease's city in lower-case ASCII, with `_` between words: `sao_paulo`.
    pub fn city_slug(&self) -> Option<&str> {
        self.city.as_deref()
    }

    /// Returns the id of the session's current generation, if the lease is sticky.
    pub fn session(&self) -> Option<SessionId> {
        self.session
    }
}

impl fmt::Debug for Login<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login")
            .field("account", &self.account)
            .field("lease", &self.lease)
            .finish_non_exhaustive()
    }
}

fn is_country(code: &str) -> bool {
    code.len() == 2 && !code.contains(' ') && COUNTRIES.contains(code)
}
