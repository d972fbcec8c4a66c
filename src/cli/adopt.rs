//! `adopt`: makes existing sink tables this mirror's, under their names.

use anyhow::{Result, bail, ensure};

use super::{
    output::{print, printable},
    parts::Parts,
};
use crate::{model::Stop, sink::Terms, store::Request};

const UNKNOWN: &str = "without a [database], the mirror cannot know which changes the former owner had yet to \
    write, nor which rows it had deleted, so a late record may bring one back";

#[derive(clap::Args)]
pub struct Args {
    /// As schema.table
    #[arg(required = true)]
    tables: Vec<String>,
    /// Go ahead without a [database], though no scan can then make the tables right
    #[arg(long)]
    accept_loss: bool,
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    let sink = parts.sink().await?;
    ensure!(
        sink.abilities().is_readable(),
        Stop::Usage("Firehose's tables have no owner to take them from".into())
    );
    let tables = parts.tables().await?;
    let names = Parts::choose(&tables, &args.tables)?;
    let mirror = parts.store().await?.manifest().await?.unwrap_or_default().mirror;
    let terms = Terms { adopts: true, may_discard: parts.config.can_mend(), ..Terms::default() };
    for table in tables.mirrored.iter().filter(|table| names.contains(&table.name.to_string())) {
        let mut exists = false;
        for table in table.in_sink() {
            exists |= sink.check(table, &mirror, &terms).await?.is_some();
        }
        if !exists {
            bail!(Stop::Usage(format!(
                "the sink has no table {} to adopt; `dsql-mirror run` creates it",
                table.target
            )));
        }
    }
    let can_scan = parts.database.is_some();
    ensure!(
        can_scan || args.accept_loss,
        Stop::Attention(format!("{UNKNOWN}. Add a [database], or go ahead with --accept-loss"))
    );
    parts.ask(tables, Request::Adopt { tables: names.clone() }, names.clone()).await?;
    let rest = match can_scan {
        true => "and scanned".into(),
        false => format!(
            "as found: {UNKNOWN}. `dsql-mirror checkpoint reset` reads again what the stream still has"
        ),
    };
    Ok(print(printable(&format!("Adopted {}, {rest}.", names.join(", "))))?)
}
