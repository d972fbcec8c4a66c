//! A folder or S3 prefix of JSON lines, read as one shard in name order.

mod lines;
mod splits;

use std::{
    collections::BTreeSet,
    io::{self, Read},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use backon::RetryableWithContext;
use futures::TryStreamExt;
use lines::{Input, Lines, Pages};
use object_store::{GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::{sync::mpsc::Sender, task::spawn_blocking, time::Instant};
use tokio_util::io::{StreamReader, SyncIoBridge};

pub use lines::records_of;

use super::{Event, Page, Reach, Resume, Source};
use crate::{
    model::{Clock, FilePosition, Outage, Position, Positions, Stop},
    observe::{Board, Trouble},
    platform::{
        aws::{Aws, Call},
        backoff,
        objects::Location,
    },
};

const SHARD: &str = "files";
/// Among the positions, and no file's name: the folder has been listed before.
const BEGUN: &str = "/";

pub struct Files {
    objects: Arc<dyn ObjectStore>,
    look_every: Duration,
    clock: Clock,
    board: Arc<Board>,
}

impl Files {
    pub async fn open(location: &Location, aws: &Aws, clock: Clock, board: Arc<Board>) -> Result<Self> {
        let look_every = match location {
            Location::Folder(path) => {
                ensure!(path.is_dir(), Stop::Usage(format!("source.path: {location} is not a folder")));
                Duration::from_millis(200)
            }
            Location::S3 { .. } => Duration::from_secs(5),
        };
        Ok(Self { objects: location.open(aws, "source").await?, look_every, clock, board })
    }

    /// Lists the files and opens one, to try the permissions. Returns how many there are.
    pub async fn try_reading(&self, location: &Location) -> Result<usize> {
        let call = |action: &str| Call::to_storage(action, &location.to_string());
        let files = self.list().await.with_context(|| call("s3:ListBucket"))?;
        if let Some(file) = files.first() {
            self.objects.get(&file.location).await.with_context(|| call("s3:GetObject"))?;
        }
        Ok(files.len())
    }

    /// Hidden files and folders are editors' and copiers' own.
    async fn list(&self) -> Result<Vec<ObjectMeta>> {
        let mut files: Vec<_> =
            self.objects.list(None).try_collect().await.context("cannot list source.path")?;
        files.retain(|file| !file.location.parts().any(|part| part.as_ref().starts_with('.')));
        files.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(files)
    }

    /// Reads what is new, and returns how long listing took.
    async fn catch_up(&self, from: &mut Resume, out: &Sender<Event>) -> Result<Duration> {
        let (listed_at, began) = (self.clock.now(), Instant::now());
        let files = self.list().await?;
        let listing = began.elapsed();
        if !from.positions.contains_key(BEGUN) {
            // Later a file may arrive with an old time on it, so the start applies only now.
            let skipped =
                files.iter().filter(|file| Some(file.last_modified) < from.start.time()).map(|file| {
                    let read_whole = Some((file.size, file.last_modified));
                    (
                        file.location.to_string(),
                        Position::File(FilePosition { read_whole, ..FilePosition::default() }),
                    )
                });
            let positions: Vec<_> = skipped
                .chain([(BEGUN.into(), Position::Stream { arn: SHARD.into(), created: listed_at })])
                .collect();
            from.positions.extend(positions.clone());
            out.send(Event::Page(Page { positions, ..Page::default() })).await?;
        }
        for file in &files {
            let position = match from.positions.get(file.location.as_ref()) {
                Some(Position::File(position)) => position.clone(),
                _ => FilePosition::default(),
            };
            if position.read_whole != Some((file.size, file.last_modified)) {
                let read = self.read_file(file, position, from, out).await;
                read.with_context(|| format!("cannot read {}", file.location))?;
            }
        }
        let listed: BTreeSet<&str> = files.iter().map(|file| file.location.as_ref()).chain([BEGUN]).collect();
        let gone = from.positions.extract_if(.., |name, _| !listed.contains(name.as_str()));
        let positions = gone.map(|(name, _)| (name, Position::Gone)).collect();
        if !from.is_second {
            self.warn_of_unfinished(&from.positions);
        }
        let shards = vec![(SHARD.into(), Reach::CaughtUp(listed_at))];
        out.send(Event::Page(Page { positions, shards, ..Page::default() })).await?;
        Ok(listing)
    }

    fn warn_of_unfinished(&self, positions: &Positions) {
        let is_unfinished = |position: &Position| matches!(position, Position::File(file) if file.unfinished);
        let trouble = positions.iter().find(|(_, position)| is_unfinished(position)).map(|(name, _)| {
            Trouble::warning(
                format!("{name} ends partway through a record, which is left unread"),
                "It is read once it is complete. If the file was cut off, mend it or end it with a newline.",
            )
        });
        self.board.set_trouble("unfinished_file", trouble);
    }

    async fn read_file(
        &self,
        file: &ObjectMeta,
        mut position: FilePosition,
        resume: &mut Resume,
        out: &Sender<Event>,
    ) -> Result<()> {
        let (max_records, page_bytes) = (resume.max_page_records, resume.page_bytes);
        // A file that changed without growing was edited. Reading it again is always safe.
        if position.read_whole.take().is_some_and(|(size, _)| file.size <= size) {
            position = FilePosition::default();
        }
        let mut lines = self.lines_from(file, position).await?;
        let mut plain = lines.take_plain_file();
        while !lines.is_at_end() {
            let mut pages;
            (lines, pages) =
                spawn_blocking(move || lines.next_pages(max_records, page_bytes).map(|pages| (lines, pages)))
                    .await??;
            let (_, last) = pages.last_mut().expect("there is always a page");
            last.read_whole = lines.is_at_end().then_some((file.size, file.last_modified));
            let position = send(file, pages, resume, out).await?;
            if let Some(plain) = plain.take().filter(|_| !lines.is_at_end()) {
                let mut splits =
                    splits::read(plain.try_clone()?, file.size, position, max_records, page_bytes);
                let mut after_splits = None;
                while let Some(pages) = splits.try_next().await? {
                    after_splits = Some(send(file, pages, resume, out).await?);
                }
                if let Some(position) = after_splits {
                    // Not by its name, which it may have lost meanwhile.
                    let rest = spawn_blocking(move || Lines::resume(Input::File(plain), position)).await??;
                    lines = rest.context("it was rewritten while it was read")?;
                }
            }
        }
        Ok(())
    }

    /// From the start, if the file is no longer the one that was read up to `position`.
    async fn lines_from(&self, file: &ObjectMeta, mut position: FilePosition) -> Result<Lines> {
        loop {
            let (input, from) = (self.input(file).await?, std::mem::take(&mut position));
            if let Some(lines) = spawn_blocking(move || Lines::resume(input, from)).await?? {
                return Ok(lines);
            }
        }
    }

    async fn input(&self, file: &ObjectMeta) -> Result<Input> {
        Ok(match self.objects.get(&file.location).await?.payload {
            GetResultPayload::File(file, _) => Input::File(file),
            GetResultPayload::Stream(stream) => {
                // Marked as another kind, or a dropped connection would pass for the file's end.
                let reader = SyncIoBridge::new(StreamReader::new(stream.map_err(io::Error::other)));
                Input::Stream(Box::new(reader) as Box<dyn Read + Send>)
            }
        })
    }
}

/// Returns the position after the last page.
async fn send(
    file: &ObjectMeta,
    pages: Pages,
    resume: &mut Resume,
    out: &Sender<Event>,
) -> Result<FilePosition> {
    let name = file.location.to_string();
    let mut last = FilePosition::default();
    for (records, position) in pages {
        last = position.clone();
        let moved = (name.clone(), Position::File(position));
        resume.positions.extend([moved.clone()]);
        let shards = vec![(SHARD.into(), Reach::Behind(None))];
        out.send(Event::Page(Page { name: name.clone(), records, positions: vec![moved], shards })).await?;
    }
    Ok(last)
}

#[async_trait]
impl Source for Files {
    async fn read(&self, mut from: Resume, out: Sender<Event>) -> Result<()> {
        let mut has_started = false;
        loop {
            // A file may vanish, or a download time out while the sink holds us back.
            let attempt = |mut from: Resume| async {
                let outcome = self.catch_up(&mut from, &out).await;
                (from, outcome)
            };
            let retrying = attempt.retry(backoff().take(6)).context(from);
            let outcome;
            (from, outcome) = retrying.notify(|error, _| tracing::warn!("{error:#}; trying again")).await;
            match outcome {
                Ok(listing) => {
                    has_started = true;
                    self.board.set_trouble("source", None);
                    tokio::time::sleep(self.look_every.max(listing * 10)).await;
                }
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(object_store::Error::Generic { store: "S3", .. })
                    ) =>
                {
                    let remedy = "The mirror keeps trying. `dsql-mirror check` tries the source.";
                    self.board.set_trouble("source", Some(Trouble::error(format!("{error:#}"), remedy)));
                    ensure!(has_started, Outage(error));
                }
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Start;

    #[tokio::test]
    async fn a_file_that_is_removed_while_it_is_read_is_read_to_its_end() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("records");
        std::fs::write(&path, format!("{{{:99}}}\n", "").repeat(2000)).unwrap();
        let objects = Arc::new(object_store::local::LocalFileSystem::new_with_prefix(&folder).unwrap());
        let clock = Clock::system();
        let files = Files { objects, look_every: Duration::ZERO, board: Board::new(clock.clone()), clock };
        let mut from = Resume {
            positions: Positions::new(),
            start: Start::Earliest,
            max_page_records: 100,
            page_bytes: 4096,
            is_second: false,
        };
        let (out, mut events) = tokio::sync::mpsc::channel(1);
        let reading = async move { files.catch_up(&mut from, &out).await };
        let counting = async {
            let mut records = 0;
            while let Some(Event::Page(page)) = events.recv().await {
                records += page.records.len();
                if records > 500 {
                    std::fs::remove_file(&path).ok();
                }
            }
            records
        };
        let (outcome, records) = tokio::join!(reading, counting);
        assert_eq!((outcome.is_ok(), records), (true, 2000));
    }
}
