//! `healthcheck`: asks the worker on this machine how it is.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result};

use super::parts::Parts;

#[derive(clap::Args)]
pub struct Args {
    /// Ask /readyz rather than /livez
    #[arg(long)]
    ready: bool,
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    let mut address = parts.config.listen;
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let url = format!("http://{address}/{}", if args.ready { "readyz" } else { "livez" });
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(4)).build()?;
    client.get(url).send().await.context("no worker answers at http.listen")?.error_for_status()?;
    Ok(())
}
