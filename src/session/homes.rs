//! Checking a home or a backup, and restoring one.

use std::path::Path;

use cloakroom_formats::Formats;

use super::{Gateway, Session};
use crate::audit::Action;
use crate::operations::{self, Findings};
use crate::{Creation, Home, Limits, Result, sql};

impl Gateway {
    pub async fn verify(&self) -> Result<Findings> {
        self.operator().verify(false).await
    }

    /// `home` tells where the keys are.
    pub async fn verify_backup(home: &Home, folder: &Path, formats: Formats) -> Result<Findings> {
        let backup =
            Self::open(operations::backup_in(home, folder)?, Creation::Never, formats, Limits::default()).await?;
        let findings = backup.operator().verify(true).await;
        backup.close().await.and(findings)
    }

    /// Does nothing but report, if the backup is damaged.
    pub async fn restore(home: Home, folder: &Path, formats: Formats) -> Result<Findings> {
        let open = |home| Self::open(home, Creation::Never, formats.clone(), Limits::default());
        let backup = open(operations::backup_in(&home, folder)?).await?;
        let findings = backup.operator().verify(true).await?;
        if findings.damage.is_empty() {
            operations::restore(&backup.0.services.tables, &home).await?;
            let restored = open(home).await?;
            restored.operator().as_operator(Action::Restore, "restore", async |_, _| Ok(())).await?;
            restored.close().await?;
        }
        backup.close().await.map(|()| findings)
    }
}

impl Session {
    /// It leaves no record, so it works on a backup, and on a log that is too damaged to add to.
    async fn verify(&self, is_backup: bool) -> Result<Findings> {
        let (recording, request) = self.begin(Action::Statement)?;
        let findings = async {
            let caller = request.caller().await?;
            let findings = operations::verify(&caller, is_backup).await?;
            Ok(Findings { damage: [sql::damaged_grants(&caller), findings.damage].concat(), ..findings })
        };
        recording.finish_if_failed(Ok(findings.await))?
    }
}
