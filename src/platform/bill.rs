//! Counts the requests that this process sends, which are what AWS charges for.

use std::sync::LazyLock;

use aws_sdk_kinesis::{
    config::{ConfigBag, Intercept, RuntimeComponents, interceptors::BeforeTransmitInterceptorContextRef},
    error::BoxError,
};
use prometheus::{IntCounterVec, Opts};

pub static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let options = Opts::new("requests_total", "Requests sent to other services, retries included.");
    let requests = IntCounterVec::new(options, &["service", "kind"]).expect("the metric is valid");
    // So that the metric exists for a mirror of local files too.
    requests.with_label_values(&["state", "put"]);
    requests
});

pub fn count(service: &str, kind: &str) {
    REQUESTS.with_label_values(&[service, kind]).inc();
}

/// Counts the calls of the SDK's client for this service, each under its operation's name.
#[derive(Debug)]
pub struct SdkCalls(pub &'static str);

impl Intercept for SdkCalls {
    fn name(&self) -> &'static str {
        "SdkCalls"
    }

    fn read_before_transmit(
        &self,
        call: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let target = call.request().headers().get("x-amz-target").unwrap_or_default();
        count(self.0, target.rsplit('.').next().unwrap_or_default());
        Ok(())
    }
}
