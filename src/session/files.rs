//! The work on files. Paths reach the whole host, so only the operator may give them.

use std::sync::atomic::Ordering;

use cloakroom_policies::MayReveal;
use zeroize::Zeroizing;

use super::Session;
use crate::audit::Action;
use crate::files::{Input, Opener, Output, no_progress};
use crate::protect::{self, Context, Report, Rules, Target};
use crate::{Error, Result};

impl Session {
    /// With `rejects`, malformed rows of text files go there instead of being errors.
    pub async fn protect(
        &self,
        input: &Input,
        rules: &Rules,
        target: &Target,
        rejects: Option<&Output>,
    ) -> Result<Report> {
        let protect = async |context: Context<'_>, _| {
            let context = Context { rejects, ..context };
            match target {
                Target::NewTable(table)
                | Target::Append { table, .. }
                | Target::Replace(table)
                | Target::Merge { table, .. } => protect::protect_to_table(context, input, rules, table, target).await,
                Target::File { output, encrypt } => {
                    protect::protect_to_file(context, input, rules, output, *encrypt).await
                }
            }
        };
        self.on_files(Action::Protect, protect).await
    }

    pub async fn unprotect(&self, input: &Input, output: &Output) -> Result<Report> {
        self.on_files(Action::Unprotect, async |context, proof| protect::unprotect(context, input, output, proof).await)
            .await
    }

    /// With `refresh`, an attached table keeps its rules and grants, and takes the files as they are now.
    pub async fn attach(&self, table: &str, input: &Input, rules: &Rules, refresh: bool) -> Result<Report> {
        self.on_files(Action::Attach, async |context, _| protect::attach(context, table, input, rules, refresh).await)
            .await
    }

    /// The key of one encrypted file, in hexadecimal. It opens that file's tokens, and nothing else.
    pub async fn file_key(&self, path: &str) -> Result<Zeroizing<String>> {
        let (recording, request) = self.begin(Action::FileKey)?;
        let read = async {
            let caller = request.caller().await?;
            caller.access.operate().ok_or_else(not_operator)?;
            Opener::new(&request.services.tables.formats, Some(&caller.state), &Input::at(path))?.data_key()
        };
        recording.finish_durably(read.await).await
    }

    async fn on_files(
        &self,
        action: Action,
        work: impl AsyncFnOnce(Context<'_>, MayReveal) -> Result<Report>,
    ) -> Result<Report> {
        let (recording, request) = self.begin(action)?;
        let run = async {
            let proof = request.caller().await?.access.operate().ok_or_else(not_operator)?;
            let (tables, progress) = (&request.services.tables, &self.progress.clone().unwrap_or_else(no_progress));
            let context = Context {
                catalog: &tables.catalog,
                formats: &tables.formats,
                tables,
                runner: &request.runner,
                activity: &request.activity,
                progress,
                rejects: None,
                erased_rows: &Default::default(),
            };
            let report = work(context, proof).await?;
            request.activity.note(|record| record.rows = Some(report.rows));
            Ok(Report { erased_rows: context.erased_rows.load(Ordering::Relaxed), ..report })
        };
        recording.finish(run.await)
    }
}

pub(super) fn not_operator() -> Error {
    Error::Denied("only the operator works on files and keys".into())
}
