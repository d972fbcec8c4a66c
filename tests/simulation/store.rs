//! An object store in memory, reached through a faulty process.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, memory::InMemory,
    path::Path,
};

use crate::faults::{Injected, Process};

#[derive(Clone)]
pub struct FaultyStore(pub Process, pub Arc<InMemory>);

fn flat<T>(outcome: Result<Result<T>, Injected>) -> Result<T> {
    outcome.map_err(|injected| Error::Generic { store: "simulated", source: injected.into() })?
}

#[async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (objects, path) = (self.1.clone(), path.clone());
        flat(self.0.write(async move { objects.put_opts(&path, payload, options).await }).await)
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        flat(self.0.read(self.1.get_opts(path, options)).await)
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let Self(process, objects) = self.clone();
        let deleting = async move {
            let paths: Vec<Path> = paths.try_collect().await?;
            let effect = async move {
                for path in paths {
                    objects.delete(&path).await?;
                }
                Ok(Path::default())
            };
            flat(process.write(effect).await)
        };
        stream::once(deleting).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (Self(process, objects), prefix) = (self.clone(), prefix.cloned());
        let listing = async move {
            flat(process.read(async { objects.list(prefix.as_ref()).try_collect::<Vec<_>>().await }).await)
        };
        stream::once(listing).map_ok(|files| stream::iter(files).map(Ok)).try_flatten().boxed()
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("the state store uploads whole files")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        unreachable!("the state store lists without one")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("the state store never copies")
    }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("simulated")
    }
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
