//! Keeps an exact copy of Aurora DSQL tables. The product is the `dsql-mirror` binary; these
//! modules are visible only so that its tests can reach them, and may change in any release.
#![deny(unsafe_code)]

#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod config;
mod database;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod normalize;
#[doc(hidden)]
pub mod observe;
#[doc(hidden)]
pub mod pipeline;
#[doc(hidden)]
pub mod platform;
#[doc(hidden)]
pub mod scan;
#[doc(hidden)]
pub mod schema;
#[doc(hidden)]
pub mod sink;
#[doc(hidden)]
pub mod source;
#[doc(hidden)]
pub mod state;
#[doc(hidden)]
pub mod store;
