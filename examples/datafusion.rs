//! Queries a gateway's table from your own DataFusion, as the user whom the environment names:
//!
//! ```sh
//! export CLOAKROOM_URL=http://127.0.0.1:8700 CLOAKROOM_API_KEY=…
//! cargo run --example datafusion -- people "SELECT region, count(*) FROM people GROUP BY region"
//! ```

use cloakroom::Client;
use datafusion::prelude::SessionContext;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, table, sql] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a table's name, and a query".into());
    };
    let client = Client::from_environment()?.ok_or("set CLOAKROOM_URL")?;
    let context = SessionContext::new();
    context.register_table(table, client.table(table, false).await?)?;
    client.functions().into_iter().for_each(|function| context.register_udf(function));
    Ok(context.sql(sql).await?.show().await?)
}
