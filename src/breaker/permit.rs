pub(super) use super::routes::Permit;
