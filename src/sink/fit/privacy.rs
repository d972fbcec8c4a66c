//! What a change to `hash_columns`, the hash key or `where` calls for in a sink table that exists.

use super::{Fitting, former_prefix};
use crate::model::{Filter, Judge, Term};

pub fn follow(fitting: &mut Fitting) -> Result<(), String> {
    let existing = fitting.existing;
    if existing.provenance.columns.is_empty() && !existing.has_rows {
        return Ok(());
    }
    (0..fitting.table.columns.len()).try_for_each(|place| follow_hashing(fitting, place))?;
    // Each rewrites the table without the column that the other needs.
    if fitting.plan.rewrites && !fitting.plan.merged.is_empty() {
        return Err(
            "cannot take a new `renamed` and a change of hashing at once; change one of them first".into()
        );
    }
    follow_filter(fitting)
}

fn follow_hashing(fitting: &mut Fitting, place: usize) -> Result<(), String> {
    let Fitting { existing, table, terms, .. } = *fitting;
    let column = &table.columns[place];
    let now = table.hashed_with(column);
    let Some(at) = fitting.plan.places[place] else {
        // Until any column was hashed, the values of one that the schema lacked were rescued.
        if now.is_some() && existing.has_rows && existing.provenance.hashed.is_empty() {
            fitting.plan.rewrites = true;
            fitting.plan.fit.purges = true;
        }
        return Ok(());
    };
    let (name, stored_type) = &existing.columns[at];
    let was = existing.provenance.hashed.get(name).map(String::as_str);
    if was == now {
        return Ok(());
    }
    if was.is_none() {
        drop_former_columns(fitting, name);
    }
    fitting.plan.places[place] = None;
    fitting.plan.merged.retain(|(_, into)| now.is_some() || *into != at);
    let can_hash = was.is_none() && *stored_type == (fitting.dialect.type_of)(&column.in_source());
    let why = match (was, now) {
        (None, _) => format!("has column {name} in the clear, which is now to be hashed"),
        (_, None) => format!("has only hashes in column {name}, which is no longer to be hashed"),
        _ => format!("has column {name} hashed with another privacy.hash_key"),
    };
    if now.is_none() && table.is_history() {
        fitting.set_aside(at);
        return Ok(());
    }
    if !can_hash && !terms.may_discard && !table.is_history() {
        return Err(format!(
            "{why}, and only a scan can fill it again. Put the setting back, or add a [database]"
        ));
    }
    let plan = &mut fitting.plan;
    if was.is_some() && now.is_some() {
        // A wrong secret in a deployment must not cost a history its hashes.
        plan.fit
            .objections
            .push(format!("{why}. Going on drops those hashes for good, and a scan hashes the present rows"));
    }
    if can_hash && terms.adopts && existing.provenance.columns.is_empty() {
        let doubt = format!("does not record whether column {name} holds values or their hashes");
        plan.fit.objections.push(format!("{doubt}. Going on takes them for values, and hashes them"));
    }
    plan.dropped.push(at);
    plan.hashed.extend(can_hash.then_some((at, place)));
    plan.rewrites |= now.is_some();
    plan.fit.purges |= now.is_some();
    plan.fit.needs_scan |= terms.may_discard;
    plan.fit.discards.push(why);
    Ok(())
}

/// A history has set these aside, and nothing says of what type their values were in the source.
fn drop_former_columns(fitting: &mut Fitting, name: &str) {
    let prefix = former_prefix(name);
    for at in fitting.spare() {
        let former = &fitting.existing.columns[at].0;
        if fitting.table.is_history() && former.starts_with(&prefix) {
            let why = format!("has earlier values of {name} in column {former}, which cannot be hashed");
            fitting.plan.fit.objections.push(format!("{why}. Going on drops that column"));
            fitting.plan.dropped.push(at);
        }
    }
}

/// Whether rows that are stored have each column of the filter in the clear. In a new one they have nulls.
fn can_judge(fitting: &Fitting, filter: &Filter) -> bool {
    let Fitting { existing, table, plan, .. } = fitting;
    let was_written = |at| existing.provenance.table != table.identity.id || fitting.source_of(at).is_some();
    filter.can_judge_stored_rows
        && (!existing.has_rows
            || filter.columns.iter().all(|&place| plan.places[place].is_some_and(was_written)))
}

fn follow_filter(fitting: &mut Fitting) -> Result<(), String> {
    let Fitting { existing, table, terms, .. } = *fitting;
    let filter = table.privacy.filter.as_deref();
    let (was, now) = (&existing.provenance.filter, filter.map_or(&[][..], |filter| &filter.terms));
    let has_same_numbers = existing.provenance.table == table.identity.id;
    // If another column has only taken the name, a history's versions met the condition in their time.
    let is_as_written = table.is_history() && Term::imply(was, now, false);
    let narrows = !Term::imply(was, now, has_same_numbers) && !is_as_written;
    let is_blind = filter.is_some_and(|filter| !can_judge(fitting, filter));
    let widens = !Term::imply(now, was, has_same_numbers);
    let fit = &mut fitting.plan.fit;
    if narrows {
        let why = "may hold rows that `where` no longer admits";
        let blind = format!(
            "{why}, and cannot tell which: the condition needs a column that is excluded, hashed or new to it"
        );
        match (is_blind, table.is_history()) {
            (true, false) if !terms.may_discard => {
                return Err(format!("{blind}. Put the setting back, or add a [database]"));
            }
            (true, true) if !table.has_key() => return Err(blind),
            (true, true) => fit.objections.push(format!(
                "{blind}. Going on removes the history of every key that is not live after the scan"
            )),
            _ => {}
        }
        fit.discards.push(why.into());
        fit.purges = true;
        fit.removes_rows = Some(if is_blind { Judge::Scan } else { Judge::Filter });
    }
    if widens && !terms.may_discard && !table.is_history() {
        fit.objections.push(
            "may lack rows that `where` now admits, and only a scan could bring them all. Add a [database]; or go on \
             without them, and `dsql-mirror checkpoint reset` brings those that the stream still has"
                .into(),
        );
    }
    fit.needs_scan |= terms.may_discard && (narrows || widens);
    Ok(())
}
