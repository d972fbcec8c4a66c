//! Plain data that the other modules pass to each other.

mod cell;
mod change;
mod key;
mod position;
mod record;
mod stop;
mod table;
mod time;

pub use cell::{Cell, Cells, decimal_text};
pub use change::{Changes, Counts, Op, Origin};
pub use key::{Digest, Key, KeySeed};
pub use position::{FilePosition, Position, Positions, SequenceNumber, ShardPosition, Start};
pub use record::{DeadLetter, MAX_RECORD_BYTES, Place, Record};
pub use stop::Stop;
pub use table::{Column, Kind, Lookback, Overlap, RESCUED_COLUMN, TableName, TableSchema, VERSION_COLUMN};
pub use time::{Clock, DAY_MICROS, Epoch, Time, Version};
