//! A credential that a task of its own keeps fresh.
//!
//! Callers only read. If they took a lock to renew it, the lock could pass to a future that waits
//! unpolled in a buffered stream, and every other caller would wait for ever.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{back_off, backoff};

/// A provider may hand out the same credential until it has nearly expired.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Issued<T> {
    pub value: T,
    /// None if it never expires.
    pub lifetime: Option<Duration>,
}

pub struct Renewing<T> {
    /// None while there is nothing to use and a fetch is under way.
    current: watch::Sender<Option<Result<T, String>>>,
    refused: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Clone + Send + Sync + 'static> Renewing<T> {
    /// Fetches now, and again halfway through each credential's life.
    pub fn start<F>(fetch: impl Fn() -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Issued<T>>> + Send + 'static,
    {
        let current = watch::Sender::new(None);
        let refused = Arc::new(Notify::new());
        let task = tokio::spawn(keep_fresh(fetch, current.clone(), refused.clone()));
        Self { current, refused, _task: AbortOnDropHandle::new(task) }
    }

    pub async fn get(&self) -> Result<T> {
        let mut current = self.current.subscribe();
        let fetched = current.wait_for(Option::is_some).await?.clone();
        fetched.expect("it was waited for").map_err(|error| anyhow!(error))
    }

    /// Has the credential replaced now if it is the one that a server refused. So it is fetched
    /// once, however many calls were refused.
    pub fn replace(&self, is_refused: impl FnOnce(&T) -> bool) {
        let drop_refused = |current: &mut Option<Result<T, String>>| {
            current.take_if(|current| current.as_ref().is_ok_and(is_refused)).is_some()
        };
        if self.current.send_if_modified(drop_refused) {
            self.refused.notify_one();
        }
    }
}

async fn keep_fresh<T, F: Future<Output = Result<Issued<T>>>>(
    fetch: impl Fn() -> F,
    current: watch::Sender<Option<Result<T, String>>>,
    refused: Arc<Notify>,
) {
    let mut delays = backoff();
    let mut expires_at = Instant::now();
    loop {
        match timeout(FETCH_TIMEOUT, fetch()).await.unwrap_or_else(|_| Err(anyhow!("no answer in time"))) {
            Ok(Issued { value, lifetime }) => {
                current.send_replace(Some(Ok(value)));
                delays = backoff();
                let Some(lifetime) = lifetime else { return };
                expires_at = Instant::now() + lifetime;
                tokio::select! {
                    () = sleep(SHORTEST_WAIT.max(lifetime / 2)) => {}
                    () = refused.notified() => expires_at = Instant::now(),
                }
            }
            Err(error) => {
                // One that still works outlasts a failed renewal.
                if Instant::now() >= expires_at || current.borrow().is_none() {
                    current.send_replace(Some(Err(format!("{error:#}"))));
                }
                back_off(&mut delays).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use futures::FutureExt;

    use super::*;

    /// Numbers its credentials from 1, takes a second over each, and fails those that `fails` picks.
    fn numbered(seconds: u64, fails: fn(u32) -> bool) -> Renewing<u32> {
        let count = AtomicU32::new(0);
        Renewing::start(move || {
            let value = count.fetch_add(1, SeqCst) + 1;
            async move {
                sleep(Duration::from_secs(1)).await;
                anyhow::ensure!(!fails(value), "refused");
                Ok(Issued { value, lifetime: Some(Duration::from_secs(seconds)) })
            }
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_is_no_longer_polled_holds_up_no_other() {
        let credential = numbered(290, |_| false);
        let mut forgotten = Box::pin(credential.get());
        assert!(forgotten.as_mut().now_or_never().is_none());
        assert_eq!(credential.get().await.unwrap(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_short_lived_credential_is_renewed_once_in_its_life() {
        let credential = numbered(20, |_| false);
        for wanted in [1, 1, 2, 2, 3] {
            assert_eq!(credential.get().await.unwrap(), wanted);
            sleep(Duration::from_secs(6)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_renewal_shows_only_once_the_credential_has_expired() {
        let credential = numbered(100, |number| number > 1);
        sleep(Duration::from_secs(95)).await;
        assert_eq!(credential.get().await.unwrap(), 1);
        sleep(Duration::from_secs(20)).await;
        assert_eq!(credential.get().await.unwrap_err().to_string(), "refused");
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_credential_is_replaced_once() {
        let credential = numbered(3600, |_| false);
        credential.get().await.unwrap();
        for _ in 0..3 {
            credential.replace(|number| *number == 1);
            assert_eq!(credential.get().await.unwrap(), 2);
        }
    }
}
