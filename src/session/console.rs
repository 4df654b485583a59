//! What only the console asks.

use serde::Serialize;

use super::Session;
use crate::audit::Action;
use crate::catalog::AUDIT_TABLE;
use crate::error::refuse;
use crate::sql::{Outcome, Parameter, QueryOptions, Script, quoted_name};
use crate::{Error, Result};

const PREVIEW_ROWS: usize = 100;

/// Which pages are of use to a user. Each of their actions is still decided by itself.
#[derive(Serialize)]
pub struct Profile {
    user: String,
    is_administrator: bool,
    may_create: bool,
    may_audit: bool,
}

impl Session {
    pub(crate) async fn profile(&self) -> Result<Profile> {
        let (recording, request) = self.begin(Action::Login)?;
        recording.finish_if_failed(request.caller().await.map(|caller| Profile {
            user: caller.name.clone(),
            is_administrator: caller.access.is_administrator(),
            may_create: caller.access.may_create(""),
            may_audit: caller.table(AUDIT_TABLE).is_ok(),
        }))
    }

    /// A table's first rows as `user` sees them, as far as this administrator may see them too.
    pub(crate) async fn preview(&self, table: &str, user: &str) -> Result<Outcome> {
        let ((recording, request), user) = (self.begin(Action::Statement)?, user.to_lowercase());
        let check = async {
            let caller = request.caller().await?;
            request.activity.note(|record| record.statement = Some("a preview".into()));
            if !caller.access.is_administrator() {
                return Err(Error::Denied("only an administrator previews what others see".into()));
            }
            caller.acting_for(Some(&user))?.table(table)?;
            request.activity.note(|record| record.statement = Some(format!("a preview as {user}")));
            let unreadable = |_| {
                Error::Denied(format!(
                    "a preview shows only what {} may see too, which takes SELECT on the table",
                    caller.name
                ))
            };
            caller.table(table).map(drop).map_err(unreadable)
        };
        recording.finish(check.await)?;
        let sql = format!("SELECT * FROM {} LIMIT {PREVIEW_ROWS}", quoted_name(table));
        let statement = self.run_up_to_last(self.bind(&self.split(&sql)?, &[])?).await?;
        self.execute_with(&statement, &QueryOptions { previewed: Some(user), ..QueryOptions::default() }).await
    }

    /// For the operator, on a home where nobody can log in yet.
    pub(crate) async fn create_first_administrator(&self, name: &str, password: &str) -> Result<()> {
        if self.gateway.0.services.tables.catalog.state().await?.has_logins() {
            refuse!("this home has users by now, so the link is void");
        }
        let name = quoted_name(&name.to_lowercase());
        let sql =
            format!("CREATE USER {name} PASSWORD $1; GRANT ADMIN TO {name}; GRANT SELECT ON {AUDIT_TABLE} TO {name}");
        for statement in Script::split_limited(&sql)?.bind(&[Parameter::Text(password.to_owned())])? {
            self.execute(&statement).await?;
        }
        Ok(())
    }
}
