//! Takes the body of a successful call from the SDK, which still signs it, repeats it and reads its errors.

use std::sync::{Arc, Mutex};

use aws_sdk_kinesis::{
    config::{
        ConfigBag, Intercept, RuntimeComponents, interceptors::BeforeDeserializationInterceptorContextMut,
    },
    error::BoxError,
};
use aws_smithy_types::{body::SdkBody, byte_stream::ByteStream};
use bytes::Bytes;
use futures::stream;
use http_body::Frame;
use http_body_util::StreamBody;

use super::events::Events;

/// Ten mebibytes of records, in base64 and with their numbers.
const LONGEST_REPLY_BYTES: usize = 20 << 20;

/// For one call. Its clones share the body.
#[derive(Debug)]
pub struct Diversion<Body>(Arc<Mutex<Option<Body>>>);

impl<Body> Clone for Diversion<Body> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Body> Diversion<Body> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Once the call has succeeded.
    pub fn take(&self) -> Option<Body> {
        self.0.lock().expect("no panic").take()
    }

    fn put(&self, body: Body) {
        *self.0.lock().expect("no panic") = Some(body);
    }
}

/// A whole reply. The SDK gets an empty one when the last byte has come, so its time limit and retries cover that.
impl Intercept for Diversion<Bytes> {
    fn name(&self) -> &'static str {
        "ReplyDiversion"
    }

    fn modify_before_deserialization(
        &self,
        call: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let length = call.response().headers().get("content-length").and_then(|text| text.parse().ok());
        let Some(mut body) = take_body(call) else { return Ok(()) };
        let diversion = self.clone();
        let stand_in = async move {
            // Each piece is let go at once, so that the client reads the next into memory that is still cached.
            let mut whole = Vec::with_capacity(length.unwrap_or(0).min(LONGEST_REPLY_BYTES));
            while let Some(piece) = body.try_next().await? {
                whole.extend_from_slice(&piece);
            }
            diversion.put(whole.into());
            Ok::<_, BoxError>(Frame::data(Bytes::from_static(br#"{"Records":[]}"#)))
        };
        *call.response_mut().body_mut() = SdkBody::from_body_1_x(StreamBody::new(stream::once(stand_in)));
        Ok(())
    }
}

/// A stream of events. The SDK gets one that has ended.
impl Intercept for Diversion<Events> {
    fn name(&self) -> &'static str {
        "EventDiversion"
    }

    fn modify_before_deserialization(
        &self,
        call: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        if let Some(body) = take_body(call) {
            self.put(Events::new(body));
        }
        Ok(())
    }
}

fn take_body(call: &mut BeforeDeserializationInterceptorContextMut<'_>) -> Option<ByteStream> {
    let response = call.response_mut();
    response.status().is_success().then(|| std::mem::replace(response.body_mut(), SdkBody::empty()).into())
}
