//! As much of S3 as the mirror and PyIceberg use, in memory.

use std::collections::BTreeMap;

use axum::{
    body::Bytes,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};

const PAGE: usize = 1000;
const ABOUT: [(&str, &str); 2] = [("etag", "\"1\""), ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")];

/// By "BUCKET/KEY".
#[derive(Default)]
pub struct Objects(pub BTreeMap<String, Bytes>);

impl Objects {
    pub fn put(&mut self, path: &str, headers: &HeaderMap, body: &[u8]) -> Response {
        if headers.contains_key("if-none-match") && self.0.contains_key(path) {
            return StatusCode::PRECONDITION_FAILED.into_response();
        }
        self.0.insert(path.into(), Bytes::copy_from_slice(body));
        ABOUT.into_response()
    }

    pub fn get(&self, path: &str, headers: &HeaderMap) -> Response {
        let Some(object) = self.0.get(path) else { return StatusCode::NOT_FOUND.into_response() };
        let Some(range) = headers.get("range") else { return (ABOUT, object.clone()).into_response() };
        let (first, last) = range.to_str().unwrap().trim_start_matches("bytes=").split_once('-').unwrap();
        let first: usize = first.parse().unwrap();
        let last = last.parse().unwrap_or(usize::MAX).min(object.len() - 1);
        let range = [("content-range", format!("bytes {first}-{last}/{}", object.len()))];
        (StatusCode::PARTIAL_CONTENT, ABOUT, range, object.slice(first..=last)).into_response()
    }

    pub fn list(&self, bucket: &str, query: &BTreeMap<String, String>) -> Response {
        let prefix = format!("{bucket}/{}", query["prefix"]);
        let from = query.get("continuation-token").unwrap_or(&prefix).clone();
        let mut found = self.0.range(from..).take_while(|(path, _)| path.starts_with(&prefix));
        let mut xml = String::from("<ListBucketResult>");
        for (path, object) in found.by_ref().take(PAGE) {
            xml += &format!(
                "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>",
                &path[bucket.len() + 1..],
                object.len()
            );
        }
        if let Some((next, _)) = found.next() {
            xml += &format!("<NextContinuationToken>{next}</NextContinuationToken>");
        }
        (xml + "</ListBucketResult>").into_response()
    }

    pub fn delete(&mut self, bucket: &str, body: &[u8]) -> Response {
        let mut xml = String::from("<DeleteResult>");
        for rest in str::from_utf8(body).unwrap().split("<Key>").skip(1) {
            let key = rest.split('<').next().unwrap();
            self.0.remove(&format!("{bucket}/{key}"));
            xml += &format!("<Deleted><Key>{key}</Key></Deleted>");
        }
        (xml + "</DeleteResult>").into_response()
    }
}
