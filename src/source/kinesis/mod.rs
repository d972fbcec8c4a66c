//! Reads every shard of a Kinesis stream at once. Order does not matter, so a child does not
//! wait for its parents.

mod diversion;
mod events;
mod fan_out;
mod poll;
mod reply;
mod shard;
mod stream;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use async_trait::async_trait;
use backon::Retryable;
use shard::{Ending, Reader, Shared};
pub use stream::{Description, Stream};
use tokio::{sync::mpsc::Sender, task::JoinSet};

use super::{Event, Gap, Page, Reach, Resume, Source};
use crate::{
    config::KinesisConfig,
    model::{Clock, Position, Positions, ShardPosition, Start, Stop, Time},
    observe::{Board, Trouble},
    platform::bill::SdkCalls,
    platform::{aws::Aws, backoff},
};

/// The name under which the stream's identity is kept among the positions.
const STREAM: &str = "stream";
const SURVEY_EVERY: Duration = Duration::from_secs(30);

pub struct Kinesis {
    pub stream: Stream,
    consumer: Option<String>,
    fetch_bytes: usize,
    clock: Clock,
    board: Arc<Board>,
}

/// Shards and what is known of the stream, as of one look.
struct Survey {
    description: Description,
    /// Each with its parents.
    shards: Vec<(String, Vec<String>)>,
    at: Time,
}

impl Kinesis {
    pub async fn open(
        config: &KinesisConfig,
        aws: &Aws,
        fetch_bytes: usize,
        clock: Clock,
        board: Arc<Board>,
    ) -> Result<Self> {
        let settings = aws_sdk_kinesis::config::Builder::from(&*aws.config().await?);
        let client = aws_sdk_kinesis::Client::from_conf(settings.interceptor(SdkCalls("kinesis")).build());
        let stream = Stream::new(client, config.stream.clone());
        Ok(Self { stream, consumer: config.consumer.clone(), fetch_bytes, clock, board })
    }

    /// Gives up after `attempts` failures.
    async fn survey(&self, attempts: usize) -> Result<Survey> {
        // In this order, so that a recreated stream's shards never pass for the old one's.
        let look = || async {
            let (at, shards) = (self.clock.now(), self.stream.shards().await?);
            anyhow::Ok(Survey { at, shards, description: self.stream.describe().await? })
        };
        let complain = |error: &anyhow::Error, _| {
            self.board
                .set_trouble("source", Some(Trouble::error(format!("{error:#}"), shard::ACCESS_ADVICE)));
        };
        let retrying = look.retry(backoff().take(attempts - 1)).when(|error| Stop::of(error).is_none());
        let survey = retrying.notify(complain).await?;
        self.board.set_trouble("source", None);
        self.board.set_retention(Duration::from_secs(u64::from(survey.description.retention_hours) * 3600));
        Ok(survey)
    }

    /// Reads one incarnation of the stream, and returns the first survey of the next.
    async fn read_stream(
        &self,
        from: &mut Resume,
        mut survey: Survey,
        out: &Sender<Event>,
    ) -> Result<Survey> {
        let Description { arn, created, .. } = survey.description.clone();
        let identity = Position::Stream { arn: arn.clone(), created };
        let fetch_bytes = if from.is_second { self.fetch_bytes / 4 } else { self.fetch_bytes };
        let shared = Arc::new(Shared {
            client: self.stream.client.clone(),
            consumer_arn: match &self.consumer {
                // A second subscription to a shard would end the first, so a second read polls.
                Some(name) if !from.is_second => Some(self.stream.register(&arn, name).await?),
                _ => None,
            },
            stream_arn: arn,
            retention_hours: survey.description.retention_hours.into(),
            start: from.start,
            is_second: from.is_second,
            max_page_records: from.max_page_records,
            page_bytes: from.page_bytes,
            #[expect(clippy::disallowed_types)]
            fetching: tokio::sync::Semaphore::new(fetch_bytes),
            fetch_bytes,
            out: out.clone(),
            clock: self.clock.clone(),
            board: self.board.clone(),
        });
        let (mut readers, mut running, mut surveyed) = (JoinSet::new(), BTreeSet::new(), None);
        let mut page = Page { positions: vec![(STREAM.into(), identity.clone())], ..Page::default() };
        loop {
            shared
                .retention_hours
                .store(survey.description.retention_hours, std::sync::atomic::Ordering::Relaxed);
            for (id, position) in
                unlisted(&from.positions, &survey.shards).filter(|(id, _)| !running.contains(*id))
            {
                if !position.ended {
                    out.send(Event::Gap(shared.gap(id, position.read_to))).await?;
                }
                page.positions.push((id.clone(), Position::Gone));
                page.shards.push((id.clone(), Reach::Ended));
            }
            let began = from.start.time().unwrap_or(survey.at);
            let mut new = unread(&from.positions, &survey, surveyed.replace(survey.at), began);
            new.retain(|(id, _)| running.insert(id.clone()));
            for (id, position) in &new {
                page.positions.push((id.clone(), Position::Shard(position.clone())));
                page.shards.push((id.clone(), Reach::Behind(Some(position.read_to))));
            }
            from.positions.extend(page.positions.clone());
            from.positions.retain(|_, position| *position != Position::Gone);
            out.send(Event::Page(std::mem::take(&mut page))).await?;
            for (id, position) in new {
                readers.spawn(Reader::new(shared.clone(), id, position).run());
            }

            let mut children = Vec::new();
            if let Ok(Some(finished)) = tokio::time::timeout(SURVEY_EVERY, next_or_never(&mut readers)).await
            {
                let (id, position, ending) = finished??;
                running.remove(&id);
                from.positions.insert(id.clone(), Position::Shard(position.clone()));
                // The end is reported in the same page as the children, so that neither is lost.
                if let Ending::Closed(ids) = ending {
                    children = ids.into_iter().map(|child| (child, vec![id.clone()])).collect();
                    page.positions.push((id.clone(), Position::Shard(position)));
                    page.shards.push((id, Reach::Ended));
                }
            }
            survey = self.survey(usize::MAX).await?;
            if survey.description.created != created {
                return Ok(survey);
            }
            survey.shards.extend(children);
        }
    }
}

#[async_trait]
impl Source for Kinesis {
    async fn read(&self, mut from: Resume, out: Sender<Event>) -> Result<()> {
        let mut survey = self.survey(3).await?;
        loop {
            let now = &survey.description;
            if let Some(Position::Stream { arn, created }) = from.positions.get(STREAM)
                && (arn, created) != (&now.arn, &now.created)
            {
                let what = match *arn == now.arn {
                    true => format!("stream {arn} was deleted and recreated at {}", now.created),
                    false => format!("the checkpoint is of stream {arn}, not of {}", now.arn),
                };
                out.send(Event::Gap(Gap { what, until: self.clock.now() })).await?;
                let old = std::mem::take(&mut from.positions).into_keys();
                let (positions, shards) =
                    old.map(|id| ((id.clone(), Position::Gone), (id, Reach::Ended))).unzip();
                out.send(Event::Page(Page { positions, shards, ..Page::default() })).await?;
                from.start = Start::Earliest;
            }
            survey = self.read_stream(&mut from, survey, &out).await?;
        }
    }
}

async fn next_or_never<T: 'static>(tasks: &mut JoinSet<T>) -> Option<Result<T, tokio::task::JoinError>> {
    if tasks.is_empty() { std::future::pending().await } else { tasks.join_next().await }
}

fn shard_at<'a>(positions: &'a Positions, id: &str) -> Option<&'a ShardPosition> {
    if let Some(Position::Shard(position)) = positions.get(id) { Some(position) } else { None }
}

/// Shards that we know and that have expired.
fn unlisted<'a>(
    positions: &'a Positions,
    listed: &'a [(String, Vec<String>)],
) -> impl Iterator<Item = (&'a String, &'a ShardPosition)> {
    let listed: BTreeSet<_> = listed.iter().map(|(id, _)| id).collect();
    positions
        .keys()
        .filter(move |id| !listed.contains(id))
        .filter_map(|id| Some((id, shard_at(positions, id)?)))
}

/// Listed shards that have not been read to their end. A new one holds nothing from before the
/// last survey that lacked it, nor from before what is unread in its ancestors, or else `began`.
fn unread(
    positions: &Positions,
    survey: &Survey,
    surveyed: Option<Time>,
    began: Time,
) -> Vec<(String, ShardPosition)> {
    let (retention_hours, mut all) = (survey.description.retention_hours, BTreeMap::new());
    // A parent's id sorts before its children's.
    for (id, parents) in survey.shards.iter().collect::<BTreeSet<_>>() {
        let known =
            |parent: &String| shard_at(positions, parent).or(all.get(parent)).map(|shard| shard.read_to);
        let read_to = parents.iter().filter_map(known).max().max(surveyed).unwrap_or(began);
        let new = ShardPosition { last: None, read_to, retention_hours, ended: false };
        all.insert(id.clone(), shard_at(positions, id).cloned().unwrap_or(new));
    }
    all.into_iter().filter(|(_, position)| !position.ended).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_shard_is_not_taken_to_be_older_than_it_can_be() {
        let at = |seconds| Time::from_timestamp(seconds, 0).unwrap();
        let parent = ShardPosition { last: None, read_to: at(50), retention_hours: 24, ended: true };
        let positions = Positions::from([("a".into(), Position::Shard(parent))]);
        let description =
            Description { arn: String::new(), created: at(0), retention_hours: 24, max_record_kib: None };
        let shards =
            vec![("c".into(), vec!["b".into()]), ("b".into(), vec!["a".into()]), ("a".into(), vec![])];
        let survey = Survey { description, shards, at: at(100) };
        let times = |surveyed| {
            unread(&positions, &survey, surveyed, at(1)).iter().map(|(_, p)| p.read_to).collect::<Vec<_>>()
        };
        assert_eq!(times(None), [at(50), at(50)]);
        assert_eq!(times(Some(at(90))), [at(90), at(90)]);
    }
}
