//! Reads a range of a table over several connections. A walk over the keys alone cuts what lies ahead into
//! stretches of about a page, whatever the key's type and however its values are spread. Their pages are handed
//! on in order, so one key still says where a scan is.

use std::collections::VecDeque;

use anyhow::Result;
use futures::{FutureExt, future::BoxFuture};
use tokio_util::task::AbortOnDropHandle;

use super::{KeyText, PAGE_BYTES, PAGE_ROWS, Page, Range, Scanner, sharing::Share};
use crate::{
    model::{TableId, Version},
    normalize::Parsed,
    platform::cpu,
};

/// Nothing is known yet of how large the rows are.
const FIRST_PAGE_ROWS: usize = 100;
/// By one query.
const MOST_KEYS_WALKED: usize = 200_000;

pub struct ScannedPage {
    pub parsed: Parsed,
    /// The last row's place in the order.
    pub last: KeyText,
    pub rows: usize,
}

pub struct Pages {
    scanner: Scanner,
    table: TableId,
    version: Version,
    share: Share,
    page_rows: usize,
    /// What is left of the range, in its order: what is being read, what waits, and what has yet to be cut.
    reading: VecDeque<AbortOnDropHandle<Result<Option<Read>>>>,
    waiting: VecDeque<Range>,
    uncut: Option<Uncut>,
}

struct Uncut {
    range: Range,
    walk: Option<AbortOnDropHandle<Result<Vec<KeyText>>>>,
}

/// The first page of a stretch.
struct Read {
    parsed: BoxFuture<'static, Parsed>,
    /// The stretch after it.
    rest: Range,
    rows: usize,
    bytes: usize,
    is_full: bool,
}

impl Pages {
    /// Its rows get `version`.
    pub fn new(scanner: &Scanner, table: TableId, range: Range, version: Version) -> Self {
        let mut pages = Self {
            scanner: scanner.clone(),
            table,
            version,
            share: scanner.sharing.share(),
            page_rows: 0,
            reading: VecDeque::new(),
            waiting: VecDeque::from([range]),
            uncut: None,
        };
        pages.page_rows = FIRST_PAGE_ROWS.min(pages.most_rows());
        pages
    }

    pub async fn next(&mut self) -> Result<Option<ScannedPage>> {
        loop {
            self.read_ahead().await?;
            let Some(first) = self.reading.pop_front() else { return Ok(None) };
            let Some(Read { parsed, rest, rows, bytes, is_full }) = first.await?? else { continue };
            self.page_rows = (PAGE_BYTES * rows / bytes).clamp(1, self.most_rows());
            let last = rest.after.clone().unwrap_or_default();
            if is_full && self.is_worth_cutting(&rest) {
                self.uncut = Some(Uncut { range: rest, walk: None });
            } else if rest.after != rest.until {
                self.reading.push_front(self.read(rest));
            }
            self.read_ahead().await?;
            return Ok(Some(ScannedPage { parsed: parsed.await, last, rows }));
        }
    }

    /// A lookback's order may have no index to walk.
    fn is_worth_cutting(&self, rest: &Range) -> bool {
        let could_be_faster = self.share.pages() > 1 && !self.scanner.sharing.is_throttling();
        rest.until.is_none() && rest.lookback.is_none() && could_be_faster
    }

    fn most_rows(&self) -> usize {
        self.scanner.sharing.rows_per_second.map_or(PAGE_ROWS, |rate| (rate as usize).min(PAGE_ROWS))
    }

    /// Waits for a walk only if nothing else is left to read.
    async fn read_ahead(&mut self) -> Result<()> {
        self.start_walk();
        let is_idle = self.reading.is_empty() && self.waiting.is_empty();
        let is_ready =
            |uncut: &mut Uncut| uncut.walk.as_ref().is_some_and(|walk| is_idle || walk.is_finished());
        if let Some(Uncut { mut range, walk: Some(walk) }) = self.uncut.take_if(is_ready) {
            let boundaries = walk.await??;
            let has_more = !boundaries.is_empty();
            for boundary in boundaries {
                self.waiting.push_back(Range { until: Some(boundary.clone()), ..range.clone() });
                range.after = Some(boundary);
            }
            match has_more {
                true => self.uncut = Some(Uncut { range, walk: None }),
                false => self.waiting.push_back(range),
            }
        }
        while self.reading.len() < self.share.pages()
            && let Some(stretch) = self.waiting.pop_front()
        {
            self.reading.push_back(self.read(stretch));
        }
        self.start_walk();
        Ok(())
    }

    fn start_walk(&mut self) {
        let stretches = 2 * self.share.pages();
        let is_due = |uncut: &&mut Uncut| uncut.walk.is_none() && self.waiting.len() < stretches;
        let Some(uncut) = self.uncut.as_mut().filter(is_due) else { return };
        let (scanner, table, range) = (self.scanner.clone(), self.table, uncut.range.clone());
        // Shorter than a page, so that one query still reads it when it has gained some rows.
        let rows = (self.page_rows * 7 / 8).max(1);
        let count = stretches.min(MOST_KEYS_WALKED / rows);
        uncut.walk = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let walk = scanner.database.boundaries(scanner.normalizer.table(table), &range, rows, count);
            scanner.sharing.query(&scanner.pulse, 0, walk).await
        })));
    }

    /// The task gives None if the stretch has no row.
    fn read(&self, stretch: Range) -> AbortOnDropHandle<Result<Option<Read>>> {
        let Self { table, version, page_rows: limit, .. } = *self;
        let Scanner { database, normalizer, sharing, pulse, .. } = self.scanner.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            let query = database.page(normalizer.table(table), &stretch, limit);
            let Page { images, rows, last, is_full } = sharing.query(&pulse, limit, query).await?;
            sharing.give_back(limit.saturating_sub(rows));
            if rows == 0 {
                return Ok(None);
            }
            let bytes = images.len();
            let parsed = cpu::spawn(move || normalizer.scanned(table, &images, version)).boxed();
            Ok(Some(Read { parsed, rest: Range { after: Some(last), ..stretch }, rows, bytes, is_full }))
        }))
    }
}
