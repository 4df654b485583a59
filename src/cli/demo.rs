//! `demo`: protects a small made-up file, and reads it as three people.

use std::fs;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use cloakroom_formats::Formats;

use super::arguments::Rendering;
use super::backend::Backend;
use super::sql::script;
use crate::{Creation, Error, Gateway, Home, Input, Limits, Result, Rules, Server, ServerOptions, Statement, Target};

/// No such people exist: the ids are in ranges that are never issued, and the cards are test numbers.
const PEOPLE: &str = "\
id,name,ssn,card,region,income
1,Zoë Marlun,900-12-3456,4111 1111 1111 1111,north,52000
2,Omar Belcor,900-45-6789,5555 5555 5555 4444,south,61000
3,Li Quinros,901-78-9012,4012 8888 8888 1881,north,48500
4,Mary-Ann Torven,902-34-5678,3782 822463 10005,west,73250
";

const POLICY: &str = "\
CREATE ROLE staff;  GRANT SELECT ON people TO staff;
CREATE USER ana;  GRANT staff TO ana;
CREATE USER otto;  GRANT staff TO otto;  GRANT REVEAL ON people TO otto;
CREATE USER sam;  GRANT SELECT ON people TO sam WHERE region = 'north';
GRANT REVEAL ON people (ssn, card) TO sam MASKED WITH last(4);  DENY SELECT ON people (name, income) TO sam;
CREATE USER eve;";

const ADMINISTRATOR: &str = "\
CREATE USER admin;  GRANT ADMIN TO admin;  GRANT staff TO admin;  GRANT REVEAL ON people TO admin;
GRANT SELECT ON audit_log TO admin;";

const READERS: [(&str, &str); 3] = [
    ("ana", "An analyst sees tokens, which still count, group and join."),
    ("otto", "An auditor sees the originals."),
    ("sam", "Support in the north sees masks, its own rows, and no names or incomes."),
];

macro_rules! say {
    ($($line:tt)*) => {
        writeln!(io::stdout(), $($line)*)?
    };
}

pub async fn run(keep: Option<PathBuf>, console: Option<SocketAddr>) -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("cloakroom-demo-").tempdir()?;
    let folder = std::path::absolute(keep.as_deref().unwrap_or(scratch.path()))?;
    keep.iter().try_for_each(|keep| fs::create_dir(keep).map_err(Error::at_path(keep)))?;
    let home = Home::local(folder.join("home"), folder.join("key/root.key"));
    let open = || Gateway::open(home.clone(), Creation::IfNew, Formats::default(), Limits::default());
    let (gateway, source) = (open().await?, folder.join("people.csv"));
    fs::write(&source, PEOPLE)?;
    say!("1. Here is people.csv. Nobody in it exists.\n\n{PEOPLE}");

    say!("2. Protect it. A scan finds the sensitive columns.\n\n$ cloakroom protect people.csv --table people");
    let rules = Rules { scan: true, ..Rules::default() };
    let report = gateway
        .operator()
        .protect(&Input::at(source.to_string_lossy()), &rules, &Target::NewTable("people".into()), None)
        .await?;
    for decision in &report.decisions {
        say!("  {:5} {:14} {}", decision.column, decision.treatment, decision.reason);
    }

    // Reading the catalog's file would drop this process's locks on it.
    gateway.close().await?;
    let (stored, gateway) = (read_all(&home.folder)?, open().await?);
    let cells = || PEOPLE.lines().skip(1).flat_map(|row| row.split(',').skip(1).take(4));
    let found = cells().filter(|cell| memchr::memmem::find(&stored, cell.as_bytes()).is_some()).count();
    say!("\n3. It is now protected twice over: those columns are tokens, and the file that holds them is encrypted.");
    say!(
        "   A search of the home's {} bytes for the file's {} text values finds {found}.",
        stored.len(),
        cells().count()
    );

    say!("\n4. Say who may see what.\n\n$ cloakroom sql <<'END'\n{POLICY}\nEND");
    for statement in Statement::parse_all(POLICY)? {
        gateway.operator().execute(&statement).await?;
    }
    let acting_as = |user: &str| Backend::Local(gateway.clone(), gateway.session_of(user));
    let query = "SELECT * FROM people ORDER BY id";
    for ((user, story), step) in READERS.into_iter().zip(5..) {
        say!("\n{step}. {story}\n\n$ cloakroom sql --as {user} \"{query}\"");
        script(&acting_as(user), query, Rendering::Table).await?;
    }
    say!("\n8. Anyone else sees nothing.\n\n$ cloakroom sql --as eve \"{query}\"");
    if let Err(error) = script(&acting_as("eve"), query, Rendering::Table).await {
        say!("error: {error}");
    }
    match keep {
        Some(_) => say!(
            "\nTo go on here, set CLOAKROOM_HOME to {} and CLOAKROOM_ROOT_KEY to {}.",
            home.folder.display(),
            home.root_key
        ),
        None => say!("\nNow with your own Parquet, Avro, ORC or CSV file: cloakroom protect FILE --table NAME"),
    }
    let served = if console.is_some() { serve(&gateway, console).await } else { Ok(()) };
    served.and(gateway.close().await)
}

async fn serve(gateway: &Gateway, http: Option<SocketAddr>) -> Result<()> {
    let server = Server::bind(
        gateway.clone(),
        ServerOptions { http, postgres: None, flight: None, tls: None, connections: 100 },
    )
    .await?;
    let (mut sql, mut logins) = (ADMINISTRATOR.to_owned(), String::new());
    for (user, story) in
        [("admin", "An administrator uploads files, and says who sees what.")].into_iter().chain(READERS)
    {
        let password = &cloakroom_keys::random_id()?[..16];
        sql += &format!("ALTER USER {user} PASSWORD '{password}';");
        logins += &format!("\n  {user:5}  {password}  {story}");
    }
    for statement in Statement::parse_all(&sql)? {
        gateway.operator().execute(&statement).await?;
    }
    say!("\nOpen {} and log in as one of these. Ctrl-C ends it.{logins}", server.urls()?[0].1);
    super::serve::listen(server, false).await
}

fn read_all(path: &Path) -> io::Result<Vec<u8>> {
    if !path.is_dir() {
        return fs::read(path);
    }
    Ok(fs::read_dir(path)?.map(|entry| read_all(&entry?.path())).collect::<io::Result<Vec<_>>>()?.concat())
}
