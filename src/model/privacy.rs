//! What the settings keep out of a table besides whole columns: the values that are hashed, and the rows that do not match.

use std::{fmt, sync::Arc};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::{Column, Filter, Kind, TableSchema};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Privacy {
    /// Set if any column is hashed.
    pub hash_key: Option<HashKey>,
    pub filter: Option<Arc<Filter>>,
    /// Columns that are read only for the filter.
    pub filter_only: Vec<Column>,
}

/// A hashed column's type in the source. In the sink it is text.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceType {
    pub kind: Kind,
    pub sql_type: String,
}

#[derive(Clone)]
pub struct HashKey {
    mac: Hmac<Sha256>,
    id: String,
}

/// Lower-case hex.
pub struct Hash([u8; 64]);

impl Hash {
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("hex is text")
    }
}

impl HashKey {
    pub fn new(key: &str) -> Self {
        let mac = Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length");
        let unnamed = Self { mac, id: String::new() };
        // No value's text has a NUL.
        Self { id: unnamed.hash("\0dsql-mirror key id").as_str()[..16].into(), ..unnamed }
    }

    /// It is stored, to notice another key. It tells no more of the key than any hashed value does.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn hash(&self, text: &str) -> Hash {
        let mut hex = [0; 64];
        let digest = self.mac.clone().chain_update(text).finalize().into_bytes();
        hex::encode_to_slice(digest, &mut hex).expect("SHA-256 gives 32 bytes");
        Hash(hex)
    }
}

impl PartialEq for HashKey {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl fmt::Debug for HashKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HashKey")
    }
}

impl Column {
    /// With its type in the source.
    pub fn in_source(&self) -> Self {
        match self.hashed.clone() {
            Some(SourceType { kind, sql_type }) => Self { kind, sql_type, ..self.clone() },
            None => self.clone(),
        }
    }
}

impl TableSchema {
    /// All that is read of a source row: the table's columns, and then those that only the filter needs.
    pub fn source_columns(&self) -> Vec<Column> {
        self.columns.iter().chain(&self.privacy.filter_only).map(Column::in_source).collect()
    }

    /// The id of the key that a column is hashed with.
    pub fn hashed_with(&self, column: &Column) -> Option<&str> {
        self.privacy.hash_key.as_ref().filter(|_| column.hashed.is_some()).map(HashKey::id)
    }
}
