//! The gateway through its library: policy cases from files, and agreement with the plain engine.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod cases;
mod plain_engine;
mod plugin;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use cloakroom::formats::Formats;
use cloakroom::{Creation, Gateway, Home, Input, Outcome, Result, Rules, Statement, Target};
use futures::TryStreamExt;
use tempfile::TempDir;

struct World {
    gateway: Gateway,
    folder: TempDir,
}

impl World {
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::local(folder.path().join("home"), folder.path().join("root.key"));
        Self {
            gateway: Gateway::open(home, Creation::IfNew, Formats::default(), Default::default()).await.unwrap(),
            folder,
        }
    }

    /// Loads a file such as `people.csv` into the table `people`, under rules such as `ssn=ssn, id=integer`.
    async fn load(&self, file: &str, rules: &str, text: &str) {
        let (path, table) = (self.folder.path().join(file), file.split('.').next().unwrap());
        std::fs::write(&path, text).unwrap();
        let columns = rules
            .split(", ")
            .filter_map(|rule| rule.rsplit_once('='))
            .map(|(column, rule)| (column.into(), rule.into()));
        let is_new = self.run(None, &format!("DESCRIBE {table}")).await.is_err();
        let target =
            if is_new { Target::NewTable(table.into()) } else { Target::Append { table: table.into(), again: true } };
        let rules = Rules { columns: columns.collect(), ..Rules::default() };
        self.gateway.operator().protect(&Input::at(path.to_string_lossy()), &rules, &target, None).await.unwrap();
    }

    /// The rows of the last statement.
    async fn run(&self, user: Option<&str>, sql: &str) -> Result<Vec<String>> {
        let session = user.map_or_else(|| self.gateway.operator(), |user| self.gateway.session_of(user));
        let mut batches = Vec::new();
        for statement in Statement::parse_all(sql)? {
            batches = match session.execute(&statement).await? {
                Outcome::Rows(rows) => rows.batches.try_collect().await?,
                Outcome::Done(_) => Vec::new(),
            };
        }
        Ok(lines(&batches))
    }
}

/// Each row as its cells, with ` | ` between them.
fn lines(batches: &[RecordBatch]) -> Vec<String> {
    let options = FormatOptions::new().with_null("NULL");
    let line = |batch: &RecordBatch, row| {
        let cells = batch
            .columns()
            .iter()
            .map(|column| ArrayFormatter::try_new(column, &options).unwrap().value(row).to_string());
        cells.collect::<Vec<_>>().join(" | ")
    };
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(|row| line(batch, row))).collect()
}
