//! The events of a subscription, out of AWS's event stream encoding.

use std::fmt;

use anyhow::{Context, Result, anyhow, ensure};
use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use aws_smithy_types::{byte_stream::ByteStream, event_stream::Message};
use bytes::{Buf, Bytes};
use bytes_utils::SegmentedBuf;

use super::{reply::Reply, shard::Break};

pub struct Events {
    body: ByteStream,
    unread: SegmentedBuf<Bytes>,
    decoder: MessageFrameDecoder,
}

impl Events {
    pub fn new(body: ByteStream) -> Self {
        Self { body, unread: SegmentedBuf::new(), decoder: MessageFrameDecoder::new() }
    }

    /// None when the subscription has run out.
    pub async fn next(&mut self) -> Result<Option<Reply>, Break> {
        let failed = |error: anyhow::Error| Break::Failed(error.context("SubscribeToShard failed"));
        while let Some(message) = self.next_message().await.map_err(failed)? {
            let header = |name: &str| {
                let found = message.headers().iter().find(|header| header.name().as_str() == name)?;
                Some(found.value().as_string().ok()?.as_str())
            };
            if header(":message-type") != Some("event") {
                let code = header(":exception-type").or(header(":error-code")).unwrap_or("an unnamed error");
                let details: serde_json::Value =
                    serde_json::from_slice(message.payload()).unwrap_or_default();
                let text = details["message"].as_str().or(header(":error-message")).unwrap_or_default();
                return Err(Break::of_code(code).unwrap_or_else(|| failed(anyhow!("{code}: {text}"))));
            }
            if header(":event-type") == Some("SubscribeToShardEvent") {
                return Reply::read(message.payload()).map(Some).map_err(failed);
            }
        }
        Ok(None)
    }

    async fn next_message(&mut self) -> Result<Option<Message>> {
        loop {
            let frame = self.decoder.decode_frame(&mut self.unread).context("an event is damaged")?;
            if let DecodedFrame::Complete(message) = frame {
                return Ok(Some(message));
            }
            let Some(bytes) = self.body.try_next().await? else {
                ensure!(!self.unread.has_remaining(), "an event is cut short");
                return Ok(None);
            };
            self.unread.push(bytes);
        }
    }
}

/// Its bytes are users' rows.
impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Events")
    }
}
