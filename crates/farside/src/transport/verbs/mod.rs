//! RDMA verbs.

#[allow(dead_code, unused_imports)]
pub(crate) mod route;
