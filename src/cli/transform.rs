//! `transform`: records to flat lines, one for one, with no state and no filtering by version.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::PathBuf,
};

use anyhow::Result;

use super::parts::Parts;
use crate::{
    config::{FirehoseConfig, FirehoseMode, SinkConfig},
    model::{ChunkId, Clock, KeySeed, Origin, Record, Stop},
    normalize::{
        Normalizer, Parsed,
        chunks::{Piece, Pieces},
        flat::Flat,
    },
    platform::cpu,
    source::files::records_of,
};

#[derive(clap::Args)]
pub struct Args {
    /// JSON lines, plain or gzip [default: standard input]
    file: Option<PathBuf>,
}

struct Transform {
    normalizer: Normalizer,
    clock: Clock,
    name: String,
    upserts: bool,
    waiting: BTreeMap<ChunkId, Pieces<Piece>>,
    completed: BTreeSet<ChunkId>,
}

pub async fn run(args: Args, parts: Parts) -> Result<()> {
    let (name, input): (_, Box<dyn Read + Send>) = match args.file.filter(|file| file.as_os_str() != "-") {
        Some(path) => {
            let file = File::open(&path)
                .map_err(|error| Stop::Usage(format!("cannot read {}: {error}", path.display())))?;
            (path.display().to_string(), Box::new(file))
        }
        None => ("stdin".into(), Box::new(io::stdin())),
    };
    let mut transform = Transform {
        normalizer: Normalizer::new(parts.all_tables().await?, KeySeed::default(), false),
        clock: parts.clock.clone(),
        name,
        upserts: matches!(
            parts.config.sink,
            SinkConfig::Firehose(FirehoseConfig { mode: FirehoseMode::Merge, .. })
        ),
        waiting: BTreeMap::new(),
        completed: BTreeSet::new(),
    };
    let mut out = BufWriter::new(io::stdout());
    cpu::in_place(|| {
        records_of(input, |records| records.iter().try_for_each(|record| transform.record(record, &mut out)))
    })?;
    for piece in transform.waiting.values().filter_map(|pieces| pieces.in_order().next()) {
        tracing::warn!(
            position = piece.position,
            "left out a chunked record whose other pieces are not in the input"
        );
    }
    Ok(out.flush()?)
}

impl Transform {
    fn record(&mut self, record: &Record, out: &mut impl Write) -> io::Result<()> {
        let mut parsed =
            self.normalizer.parse(&self.name, std::slice::from_ref(record), Origin::Stream, self.clock.now());
        for chunk in parsed.unwanted_chunks.drain(..) {
            self.waiting.remove(&chunk);
            self.completed.insert(chunk);
        }
        if let Some(piece) = parsed.pieces.pop().filter(|piece| !self.completed.contains(&piece.chunk)) {
            parsed = self.assemble(piece).unwrap_or_default();
        }
        for letter in &parsed.letters {
            tracing::warn!(
                position = letter.position,
                cause = letter.cause,
                "left out a record that would be a dead letter"
            );
        }
        parsed.changes.iter().try_for_each(|changes| {
            out.write_all(
                Flat::new(self.normalizer.table(changes.table), changes).line(0, self.upserts).as_bytes(),
            )
        })
    }

    fn assemble(&mut self, piece: Piece) -> Option<Parsed> {
        let (chunk, position) = (piece.chunk.clone(), piece.position.clone());
        let pieces = self.waiting.entry(chunk.clone()).or_default();
        pieces.add(piece.role, piece);
        let records: Vec<_> =
            pieces.in_order().take(pieces.whole()?).map(|piece| piece.data.clone()).collect();
        self.waiting.remove(&chunk);
        let (parsed, outcome) = self.normalizer.assemble(records);
        match outcome {
            Ok(()) => drop(self.completed.insert(chunk)),
            Err(cause) => tracing::warn!(position, cause, "left out a record that would be a dead letter"),
        }
        Some(parsed)
    }
}
