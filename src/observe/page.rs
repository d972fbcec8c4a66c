//! The status page: one document, with no script and no outside assets.

use html_escape::encode_text;
use indicatif::HumanCount;

use super::{Role, SAMPLES, Sample, Severity, Status, TableCondition, span};
use crate::model::Version;

pub fn render(status: &Status, history: &[Sample]) -> String {
    let all_follow = status.count(TableCondition::Following) == status.tables.len();
    let is_well = status.is_fresh() && status.trouble.is_empty() && all_follow;
    let tone = match (status.healthy, is_well) {
        (false, _) => "error",
        (true, false) => "warning",
        (true, true) => "good",
    };
    let role = match status.role {
        Role::Standby => "This worker is a standby, and shows the holder's last report.",
        Role::Holder => "This worker holds the lease.",
        Role::Starting => "This worker is opening its tables.",
        Role::Stopped => "This worker is stopping.",
    };
    let cut = status
        .cut_ts_ns
        .map(|cut| format!(" Whole transactions up to {}.", Version(cut)))
        .unwrap_or_default();
    let trouble = status.trouble.iter().map(|trouble| {
        let class = if trouble.severity == Severity::Error { "error" } else { "warning" };
        format!(
            "<section class='trouble {class}'><b>{}</b><p>{}</p></section>",
            encode_text(&trouble.message),
            encode_text(&trouble.remedy)
        )
    });
    let counts = [
        ("Applied", status.records.applied),
        ("Stale or duplicate", status.records.superseded),
        ("Excluded", status.records.excluded),
        ("Dead letters", status.dead_letters as u64),
        ("Parked pieces", status.parked_pieces as u64),
        ("Commits", status.commits),
    ];
    let counts =
        counts.map(|(label, count)| format!("<div><dt>{label}</dt><dd>{}</dd></div>", HumanCount(count)));
    let or_dash = |text: Option<String>| text.unwrap_or("–".into());
    let tables = status.tables.iter().map(|table| {
        let name = if table.name == table.target {
            table.name.clone()
        } else {
            format!("{} → {}", table.name, table.target)
        };
        let state = table.describe();
        vec![
            name,
            state,
            or_dash(table.rows.map(|rows| HumanCount(rows).to_string())),
            or_dash(table.freshness_seconds.map(span)),
        ]
    });
    let changes = status.schema_changes.iter().rev();
    let changes =
        changes.map(|it| vec![it.table.clone(), it.change.clone(), it.at.format("%F %T UTC").to_string()]);
    let shards = status.shards.iter().map(|shard| {
        vec![
            shard.id.clone(),
            if shard.caught_up { "caught up" } else { "behind" }.into(),
            or_dash(shard.lag_seconds.map(span)),
        ]
    });
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width,initial-scale=1'>\
         <meta http-equiv=refresh content=5><link rel=icon href='data:,'><title>dsql-mirror: {summary}</title><style>{}</style>\
         <main><header class={tone}><small>dsql-mirror</small><h1>{summary}</h1><p>{role}{cut}</p></header>{}\
         <div class=charts>{}{}</div><dl>{}</dl>{}{}{}\
         <footer><a href=status>status</a> · <a href=metrics>metrics</a> · as of {}</footer></main>",
        include_str!("page.css"),
        trouble.collect::<String>(),
        chart("Records a second", history.iter().map(|s| s.records_per_second).collect(), |n| HumanCount(
            n as u64
        )
        .to_string()),
        chart("Lag", history.iter().map(|sample| sample.lag_seconds).collect(), span),
        counts.concat(),
        table(&["Table", "State", "Rows", "Freshness"], tables),
        if status.schema_changes.is_empty() {
            String::new()
        } else {
            table(&["Table", "Schema change", "Seen"], changes)
        },
        table(&["Shard", "State", "Lag"], shards),
        status.updated_at.format("%F %T UTC"),
        summary = encode_text(&status.summary),
    )
}

fn table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let head: String = headings.iter().map(|heading| format!("<th>{heading}")).collect();
    let cells =
        |row: Vec<String>| row.iter().map(|cell| format!("<td>{}", encode_text(cell))).collect::<String>();
    format!("<table><tr>{head}{}</table>", rows.map(|row| format!("<tr>{}", cells(row))).collect::<String>())
}

fn chart(title: &str, values: Vec<f64>, show: impl Fn(f64) -> String) -> String {
    let (peak, first) = (values.iter().copied().fold(0.0, f64::max), SAMPLES - values.len());
    let point =
        |(at, value): (usize, &f64)| format!("{},{:.1} ", first + at, 39.0 - 37.0 * value / peak.max(1e-9));
    let line: String = values.iter().enumerate().map(point).collect();
    format!(
        "<figure><figcaption>{title} <b>{}</b><small>peak {} in the last ten minutes</small></figcaption>\
         <svg viewBox='0 0 {last} 40' preserveAspectRatio=none role=img aria-label='{title}'>\
         <polygon points='{first},40 {line}{last},40'/><polyline points='{line}'/></svg></figure>",
        show(values.last().copied().unwrap_or(0.0)),
        show(peak),
        last = SAMPLES - 1,
    )
}
