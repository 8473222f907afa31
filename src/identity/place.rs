//! A lease's location, in normalised form.

use smol_str::{SmolStr, format_smolstr};

use crate::{Lease, gateway::login::slug};

const ANYWHERE: SmolStr = SmolStr::new_inline("///");

/// The same for all leases that ask the gateway for the same place, in every process.
pub(crate) fn place_of(lease: &Lease) -> SmolStr {
    if !lease.names_a_place() {
        return ANYWHERE;
    }
    let spell = |name: Option<&str>| {
        // A name that has no slug fails its request later.
        name.and_then(|name| slug("place", name).ok())
            .unwrap_or_default()
    };
    let country = lease.get_country().unwrap_or_default();
    let region = spell(lease.get_region());
    let city = spell(lease.get_city());
    match lease.get_asn() {
        Some(asn) => format_smolstr!("{country}/{region}/{city}/{asn}"),
        None => format_smolstr!("{country}/{region}/{city}/"),
    }
}
