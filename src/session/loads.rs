use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use super::Session;
use crate::audit::Action;
use crate::catalog::StoredFile;
use crate::error::refuse;
use crate::identity::{Identity, Peer};
use crate::sql::{LoadRequest, SealedLoad};
use crate::{Gateway, Result};

const LOAD: &str = "load";
const PART: &str = "part";

/// A load that has begun, with the session of the user who began it.
pub struct OpenLoad {
    session: Session,
    load: SealedLoad,
}

impl Session {
    /// Returns the load, which is the credential for its parts and its commit.
    pub(crate) async fn begin_load(&self, wanted: &LoadRequest) -> Result<String> {
        let (recording, request) = self.begin(Action::Load)?;
        let begin = async {
            let caller = request.caller().await?;
            crate::sql::choose_queue(&caller, self.queue().as_deref())?;
            let load = SealedLoad::begin(&caller, wanted).await?;
            self.sealer().seal(LOAD, &(&self.identity, load, self.queue()), self.expiry())
        };
        recording.finish(begin.await)
    }
}

impl OpenLoad {
    pub fn new(gateway: &Gateway, sealed: &str, peer: &Peer) -> Result<Self> {
        let (identity, load, queue): (Identity, SealedLoad, _) = gateway.0.logins.open(LOAD, sealed, peer)?;
        let session = gateway.session(identity, Arc::clone(&peer.client));
        session.set_queue(queue);
        Ok(Self { session, load })
    }

    /// Returns the part's receipt, and its rows.
    pub async fn write_part(&self, schema: SchemaRef, batches: &[RecordBatch]) -> Result<(String, u64)> {
        let (recording, mut request) = self.session.begin(Action::Load)?;
        let write = async {
            let _job = self.session.admit(&mut request, false).await?;
            let (load, caller, batches) = (self.load.clone(), request.caller().await?, batches.to_vec());
            let files = request.runner.finish(async move { load.write_part(&caller, schema, &batches).await }).await?;
            Ok((
                self.session.sealer().seal(PART, &(&self.load.id, &files), self.session.expiry())?,
                files.iter().map(|file| file.rows).sum(),
            ))
        };
        recording.finish(write.await)
    }

    pub async fn commit(&self, receipts: &[String]) -> Result<u64> {
        let (recording, request) = self.session.begin(Action::Load)?;
        let open = |receipt: &String| match self.session.sealer().open::<(String, Vec<StoredFile>)>(PART, receipt) {
            Ok((load, files)) if load == self.load.id => Ok(files),
            _ => refuse!("a part is not one of this load's"),
        };
        let commit = async {
            self.load
                .commit(&request.caller().await?, receipts.iter().map(open).collect::<Result<Vec<_>>>()?.concat())
                .await
        };
        recording.finish(commit.await)
    }
}
