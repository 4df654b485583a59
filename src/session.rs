use std::sync::Arc;

use arrow::array::ArrayRef;
use cloakroom_policies::MayReveal;
use zeroize::Zeroizing;

use crate::files::{Input, Opener};
use crate::protect::{self, Context, Output, Progress, Report, Rules, Target};
use crate::sql::{self, Caller, Outcome, Statement};
use crate::{Error, Gateway, Result};

/// The one way in. Each call decides anew what its user may do, from the catalog as it is then.
#[derive(Clone)]
pub struct Session {
    gateway: Gateway,
    /// `None` for the operator.
    user: Option<String>,
    progress: Progress,
}

/// Makes or reverses one element's tokens, for a user who was found to be allowed.
pub type Converter = Box<dyn Fn(&ArrayRef) -> Result<ArrayRef> + Send + Sync>;

impl Session {
    pub(crate) fn new(gateway: Gateway, user: Option<String>) -> Self {
        Self { gateway, user, progress: Arc::new(|_, _| {}) }
    }

    pub fn with_progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    pub async fn execute(&self, statement: &Statement) -> Result<Outcome> {
        let Gateway { catalog, home, formats, .. } = &self.gateway;
        sql::execute(
            statement,
            self.user.as_deref(),
            catalog,
            sql::Storage { home: Arc::clone(home), formats: Arc::clone(formats) },
        )
        .await
    }

    pub async fn tokenizer(&self, element: &str) -> Result<Converter> {
        self.caller().await?.tokenizer(element)
    }

    pub async fn detokenizer(&self, element: &str) -> Result<Converter> {
        self.caller().await?.detokenizer(element)
    }

    /// With `rejects`, malformed rows of text files go there instead of being errors.
    pub async fn protect(
        &self,
        input: &Input,
        rules: &Rules,
        target: &Target,
        rejects: Option<&Output>,
    ) -> Result<Report> {
        let context = Context { rejects, ..self.on_files().await?.0 };
        match target {
            Target::NewTable(name) => protect::protect_to_table(context, input, rules, name, false).await,
            Target::Append(name) => protect::protect_to_table(context, input, rules, name, true).await,
            Target::File { output, encrypt } => protect::protect_to_file(context, input, rules, output, *encrypt).await,
        }
    }

    pub async fn unprotect(&self, input: &Input, output: &Output) -> Result<Report> {
        let (context, proof) = self.on_files().await?;
        protect::unprotect(context, input, output, proof).await
    }

    /// With `refresh`, an attached table keeps its rules and grants, and takes the files as they are now.
    pub async fn attach(&self, table: &str, input: &Input, rules: &Rules, refresh: bool) -> Result<Report> {
        protect::attach(self.on_files().await?.0, table, input, rules, refresh).await
    }

    /// The key of one encrypted file, in hexadecimal. It opens that file's tokens, and nothing else.
    pub async fn file_key(&self, path: &str) -> Result<Zeroizing<String>> {
        let (context, _) = self.on_files().await?;
        Opener::new(context.formats, Some(&*context.catalog.state().await?), &Input::at(path))?.data_key()
    }

    async fn caller(&self) -> Result<Caller> {
        Caller::new(self.gateway.catalog.state().await?, self.user.as_deref())
    }

    /// Paths reach the whole host, so only the operator may give them.
    async fn on_files(&self) -> Result<(Context<'_>, MayReveal)> {
        let proof = self
            .caller()
            .await?
            .access
            .operate()
            .ok_or_else(|| Error::Denied("only the operator works on files".into()))?;
        let Gateway { catalog, home, formats, .. } = &self.gateway;
        Ok((Context { catalog, home, formats, progress: &self.progress, rejects: None }, proof))
    }
}
