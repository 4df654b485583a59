use std::ffi::OsString;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use cloakroom_formats::Codec;

const ENVIRONMENT: &str = "\
Environment:
  CLOAKROOM_HOME      The folder of the catalog and tables [default: ~/.local/share/cloakroom]
  CLOAKROOM_ROOT_KEY  The root key's file, or its URL in Vault [default: ~/.config/cloakroom/root.key]
  CLOAKROOM_TOKEN_KEY The same, for a second root key over the keys of tokens
  CLOAKROOM_PASSPHRASE, CLOAKROOM_PASSPHRASE_FILE  For a root key's file
  CLOAKROOM_CATALOG   A postgres:// URL, for a catalog that several gateways share
  CLOAKROOM_TABLES    A folder or an s3:// prefix for the tables' files
  CLOAKROOM_URL       A running gateway, for the commands that need no root key, such as sql and audit, with
                      CLOAKROOM_API_KEY, or CLOAKROOM_USER and CLOAKROOM_PASSWORD; and CLOAKROOM_CA_CERT to trust";

const PROTECT_EXAMPLES: &str = "\
Examples:
  cloakroom protect people.csv --table people
  cloakroom protect people.csv --table people --column ssn=ssn --column \"full name=name\" --column notes=drop
  cloakroom protect night.csv --table people --append
  cloakroom protect changes.csv --table people --merge-on id
  cloakroom protect people.orc --out safe.avro --column contact.email=email";

const SQL_EXAMPLES: &str = "\
Examples:
  cloakroom sql \"CREATE USER ana; GRANT SELECT ON people TO ana; GRANT REVEAL ON people (card) TO ana MASKED WITH last(4)\"
  cloakroom sql --as ana --output csv \"SELECT * FROM people\"
  cloakroom sql < policy.sql";

/// Keeps sensitive columns tokenized inside encrypted files, and shows each user only what they may see.
#[derive(Parser)]
#[command(name = "cloakroom", version, after_help = ENVIRONMENT)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the whole story on made-up data, in a scratch home
    Demo {
        /// Use this new folder, and leave it there to explore
        #[arg(long, value_name = "FOLDER")]
        keep: Option<PathBuf>,
        /// Then serve the web console on that data
        #[arg(long)]
        serve: bool,
        /// Where to serve it
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8700", value_parser = address, requires = "serve")]
        http: Address,
    },
    /// Make the root key and the home (the first `protect` does this too)
    Init {
        /// Start a second home under a root key that exists
        #[arg(long)]
        share_root_key: bool,
    },
    /// Say which columns look sensitive, as rules that `protect --rules` takes
    Scan(Scan),
    /// Tokenize the sensitive columns of files, and encrypt them, into a table or a file
    #[command(after_help = PROTECT_EXAMPLES)]
    Protect(Protect),
    /// Turn protected files back into clear ones
    Unprotect(Unprotect),
    /// Query files where they are; clear ones are tokenized as they are read
    Attach(Attach),
    /// Turn each line of standard input into its token
    Tokenize {
        /// Such as ssn, card or email; `cloakroom sql "SHOW ELEMENTS"` lists them
        element: String,
        #[command(flatten)]
        user: User,
    },
    /// Turn each token on standard input back into its value
    Detokenize {
        /// The element that made the tokens; ssn@1 names a key version, and ssn@acme a recipient
        element: String,
        #[command(flatten)]
        user: User,
    },
    /// Run queries and administer access
    #[command(after_help = SQL_EXAMPLES)]
    Sql {
        /// Statements with `;` between them. By default, standard input, or a shell on a terminal
        sql: Option<String>,
        /// How to print results
        #[arg(long, short, value_enum, default_value = "table")]
        output: Rendering,
        #[command(flatten)]
        user: User,
        #[command(flatten)]
        resources: Resources,
        /// The queue that its jobs wait in
        #[arg(long, value_name = "NAME", env = "CLOAKROOM_QUEUE")]
        queue: Option<String>,
    },
    /// Serve HTTP, Postgres wire and Flight SQL to users who log in
    Serve(Serve),
    /// Search, follow or verify the audit log
    Audit(Audit),
    /// Export, apply and check the policy, and import XACML
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// List, rotate and destroy keys
    #[command(subcommand)]
    Keys(KeysCommand),
    /// Copy the catalog and the stored tables, encrypted, into a new folder
    Backup {
        /// A local folder that is new or empty
        folder: PathBuf,
    },
    /// Bring a backup up in a new home
    Restore {
        /// The backup's folder
        folder: PathBuf,
    },
    /// Check every file, grant and audit record, and name what is damaged
    Verify {
        /// A backup's folder, in place of the home
        backup: Option<PathBuf>,
    },
    /// Delete the people whose values are on standard input from every table, and keep them out
    Erase {
        /// The element of the values, such as ssn
        element: String,
        /// Only count their rows
        #[arg(long)]
        dry_run: bool,
        /// Let these values be stored again
        #[arg(long, conflicts_with = "dry_run")]
        readmit: bool,
    },
    /// Write a query's result with pseudonyms that are one recipient's alone
    Export(Export),
    /// Keep users and roles as a database, LDAP, Kafka or an OIDC provider has them; alone, it reads every source once
    Sync {
        #[command(subcommand)]
        command: Option<SyncCommand>,
    },
    /// See a gateway's queues
    #[command(subcommand)]
    Queue(QueueCommand),
    /// Control a gateway's jobs
    #[command(subcommand)]
    Job(JobCommand),
    /// Print completions for a shell, as in `source <(cloakroom completions bash)`
    Completions {
        /// The shell that will read them
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub enum SyncCommand {
    /// Add a source, or replace its settings
    Add {
        /// The source's name
        name: String,
        /// Its settings, as TOML; - for standard input
        file: PathBuf,
    },
    /// Read one source, or all, until they are current
    Run {
        /// The source's name; all by default
        name: Option<String>,
        /// Remove what a source lacks, even if that is most of it
        #[arg(long)]
        allow_removals: bool,
    },
    /// List the sources, and how they are doing
    List(Listing),
    /// Remove a source, which shuts its users out
    Remove {
        /// The source's name
        name: String,
    },
}

#[derive(Subcommand)]
pub enum QueueCommand {
    /// List the queues, and how busy they are
    List(Listing),
    /// Show one queue
    Info {
        /// The queue's name
        name: String,
        /// List its jobs instead
        #[arg(long)]
        jobs: bool,
        #[command(flatten)]
        listing: Listing,
    },
}

#[derive(Subcommand)]
pub enum JobCommand {
    /// Stop a job
    Kill {
        /// Its number, as in `queue info --jobs`
        job: u64,
    },
    /// Move a waiting job ahead of others in its queue, or behind them
    Priority {
        /// Its number, as in `queue info --jobs`
        job: u64,
        /// From -100 to 100; a job starts at 0
        #[arg(allow_negative_numbers = true)]
        priority: i8,
    },
}

#[derive(Args)]
pub struct Listing {
    /// How to print the list
    #[arg(long, short, value_enum, default_value = "table")]
    pub output: Rendering,
}

#[derive(Subcommand)]
pub enum KeysCommand {
    /// List each key's versions, and what needs them
    List(Listing),
    /// Replace a key, while everything goes on. After a crash, run it again
    Rotate(Rotate),
    /// Remove an old version of a key for good
    Destroy {
        /// files, or element/NAME
        key: String,
        /// As in `keys list`
        version: u32,
        /// Even though files and tokens outside the home then never open again
        #[arg(long)]
        abandon_copies: bool,
    },
    /// Print the key of one encrypted file, with which another tool can read its tokens
    FileKey {
        /// The file's path or URL
        file: String,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("key").required(true).args(["root", "files", "element"])))]
pub struct Rotate {
    /// The root key, and the token key if there is one. No data is rewritten
    #[arg(long)]
    pub root: bool,
    /// With --root, move to this key file or Vault URL
    #[arg(long, value_name = "PLACE", conflicts_with_all = ["files", "element"])]
    pub to: Option<OsString>,
    /// With --root, move the token key to this key file or Vault URL, or `none`
    #[arg(long, value_name = "PLACE", conflicts_with_all = ["files", "element"])]
    pub token_key_to: Option<OsString>,
    /// The key that wraps each file's key. Every stored file is encrypted anew
    #[arg(long)]
    pub files: bool,
    /// An element's key. Its columns are tokenized anew
    #[arg(long, value_name = "NAME")]
    pub element: Option<String>,
}

#[derive(Args)]
pub struct Export {
    /// A query
    pub sql: String,
    /// Who gets the file. The same name gives the same pseudonyms
    #[arg(long, value_name = "NAME")]
    pub recipient: String,
    /// Write this file, in the format of its extension; - for standard output
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
    #[command(flatten)]
    pub writing: Writing,
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Print roles, users and grants as an SQL script
    Export {
        /// Print the grants as XACML 3.0 instead
        #[arg(long)]
        xacml: bool,
        /// Leave out ADMIN and the privileges on tokens, resources and queues, which are no XACML actions
        #[arg(long, requires = "xacml")]
        tables_only: bool,
    },
    /// Make the policy exactly this script, all or nothing, and list who gains and loses what
    Apply {
        /// The script; - for standard input
        file: PathBuf,
        /// Only list who would gain and lose what
        #[arg(long)]
        dry_run: bool,
        /// How to print the list
        #[arg(long, short, value_enum, default_value = "table")]
        output: Rendering,
    },
    /// List the grants that match nothing, and fail if there are any
    Check {
        /// How to print the list
        #[arg(long, short, value_enum, default_value = "table")]
        output: Rendering,
    },
    /// Attach an XACML 2.0 or 3.0 policy
    Import {
        /// The policy, as XML
        file: PathBuf,
    },
    /// Remove an XACML policy
    Detach {
        /// Its id, as in SHOW XACML
        id: String,
    },
    /// Print an XACML policy's decision on an XACML request
    Decide {
        /// The policy's XML file
        policy: PathBuf,
        /// The request's XML file
        request: PathBuf,
    },
}

#[derive(Args)]
pub struct User {
    /// Act as this user, not as the operator
    #[arg(long = "as", value_name = "USER")]
    pub name: Option<String>,
}

#[derive(Args)]
pub struct Resources {
    /// Memory for the sorts, joins and groupings of all running queries
    #[arg(long, value_name = "SIZE", default_value = "4GiB")]
    pub memory: ByteSize,
    /// Space for their encrypted temporary files
    #[arg(long, value_name = "SIZE", default_value = "100GiB")]
    pub spill: ByteSize,
}

#[derive(Args)]
pub struct Serve {
    /// Where to listen for HTTP, or `off`
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8700", value_parser = address)]
    pub http: Address,
    /// Where to listen for Postgres clients, or `off`
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8701", value_parser = address)]
    pub postgres: Address,
    /// Where to listen for Flight SQL, or `off`
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8702", value_parser = address)]
    pub flight: Address,
    /// A PEM certificate chain, which any address but loopback needs
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// The most open connections
    #[arg(long, value_name = "N", default_value = "1000", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub connections: u32,
    #[command(flatten)]
    pub resources: Resources,
    /// The most jobs that run at once [default: 8 for each processor]
    #[arg(long, value_name = "N")]
    pub slots: Option<std::num::NonZeroU16>,
    /// The longest time from a statement's start to its last row
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = at_most(30 * 24))]
    pub statement_timeout: Duration,
    /// How long a client may leave a result unread, or a request unfinished
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = at_most(24))]
    pub stall_timeout: Duration,
    /// How long bearer tokens, tickets and loads last
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = at_most(24))]
    pub token_lifetime: Duration,
    /// For one parent process: print the URL and an API key as JSON, and stop when standard input closes
    #[arg(long)]
    pub private: bool,
    /// With --private, give the key of this user, not the operator's
    #[arg(long = "as", value_name = "USER", requires = "private")]
    pub user: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Address(pub Option<SocketAddr>);

#[derive(Args)]
pub struct Audit {
    /// Check every record against the chain, and print the last link
    #[arg(long, exclusive = true)]
    pub verify: bool,
    /// Only this user's records
    #[arg(long)]
    pub user: Option<String>,
    /// Only records of this action
    #[arg(long, value_parser = ["login", "statement", "reveal", "change", "tokenize", "detokenize", "load", "protect", "unprotect", "attach", "file_key", "keys", "backup", "restore", "erase", "export", "sync", "check"])]
    pub action: Option<String>,
    /// Only records with this outcome
    #[arg(long, value_parser = ["ok", "denied", "failed", "cancelled", "started"])]
    pub outcome: Option<String>,
    /// Only the records of who was shown the values of this element that are on standard input
    #[arg(long, value_name = "ELEMENT", conflicts_with_all = ["follow", "reader"])]
    pub value: Option<String>,
    /// Only the records that name this table
    #[arg(long)]
    pub table: Option<String>,
    /// A date, a time, or an age such as 15m
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub since: Option<String>,
    /// A date, a time, or an age
    #[arg(long, value_name = "TIME", value_parser = moment)]
    pub until: Option<String>,
    /// Only the newest records that match
    #[arg(long, value_name = "N")]
    pub last: Option<u32>,
    /// Go on as records arrive
    #[arg(long, short, conflicts_with = "until")]
    pub follow: bool,
    /// How to print the records
    #[arg(long, short, value_enum, default_value = "table")]
    pub output: Rendering,
    /// Read as this user, not as the operator
    #[arg(long = "as", value_name = "USER")]
    pub reader: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Rendering {
    Table,
    Csv,
    Json,
    Arrow,
}

#[derive(Args)]
pub struct Scan {
    /// Files, folders or globs; - for standard input
    #[arg(required = true)]
    pub inputs: Vec<String>,
    /// Save the rules in this new file as well
    #[arg(long, value_name = "FILE", alias = "save")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub reading: Reading,
}

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["table", "out"])))]
pub struct Protect {
    /// Parquet, Avro, ORC, CSV, TSV or JSON Lines: files, folders or globs; - for standard input
    #[arg(required = true)]
    pub inputs: Vec<String>,
    /// Load the rows into this new table
    #[arg(long, value_name = "NAME", conflicts_with_all = ["format", "codec", "no_encrypt"])]
    pub table: Option<String>,
    /// Add to the table, under its own rules
    #[arg(long, conflicts_with_all = ["out", "replace", "merge_on"])]
    pub append: bool,
    /// With --append, add a file even if the table has had it already
    #[arg(long, requires = "append")]
    pub again: bool,
    /// Replace the table's rows, and keep its rules and grants
    #[arg(long, conflicts_with_all = ["out", "merge_on"])]
    pub replace: bool,
    /// Replace the rows that have the same value in this column, and add the others
    #[arg(long, value_name = "COLUMN", conflicts_with = "out")]
    pub merge_on: Vec<String>,
    /// Sort this and every later load of a new table by this column, so that lookups on it read little
    #[arg(long, value_name = "COLUMN", conflicts_with = "out")]
    pub cluster_by: Option<String>,
    /// Write this file, in the format of its extension; a folder if it ends in /; - for standard output
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Write an ordinary file of tokens, which any tool opens
    #[arg(long)]
    pub no_encrypt: bool,
    /// Set malformed rows of a text file aside in this protected file, and load the rest
    #[arg(long, value_name = "FILE")]
    pub rejects: Option<PathBuf>,
    #[command(flatten)]
    pub writing: Writing,
    #[command(flatten)]
    pub choosing: Choosing,
    #[command(flatten)]
    pub reading: Reading,
}

#[derive(Args)]
pub struct Unprotect {
    /// Protected files, folders or globs; - for standard input
    #[arg(required = true)]
    pub inputs: Vec<String>,
    /// Write this file, in the format of its extension; a folder if it ends in /; - for standard output
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
    #[command(flatten)]
    pub writing: Writing,
    /// The input's format, where its name does not tell
    #[arg(long, value_name = "FORMAT")]
    pub input_format: Option<String>,
}

#[derive(Args)]
pub struct Attach {
    /// The new table's name
    pub table: String,
    /// Files, folders or globs. Files that appear there later are picked up
    #[arg(required = true)]
    pub inputs: Vec<String>,
    /// Point an attached table at these files as they are now, keeping its rules and grants
    #[arg(long)]
    pub overwrite: bool,
    #[command(flatten)]
    pub choosing: Choosing,
    #[command(flatten)]
    pub reading: Reading,
}

#[derive(Args)]
pub struct Writing {
    /// Replace the output file if it exists
    #[arg(long)]
    pub overwrite: bool,
    /// The output's format, where its name does not tell: parquet, avro, orc, csv, tsv or jsonl
    #[arg(long, value_name = "FORMAT")]
    pub format: Option<String>,
    /// none, snappy, gzip or zstd
    #[arg(long)]
    pub codec: Option<Codec>,
}

#[derive(Args)]
#[command(next_help_heading = "Columns")]
pub struct Choosing {
    /// Treat a column with an element (ssn, phone, card, iban, uuid, name, address, email), a scheme (digits,
    /// shape, siv, gcm, hash, integer, decimal, date, timestamp), `clear` or `drop`
    #[arg(long = "column", value_name = "COLUMN=TREATMENT", value_parser = pair)]
    pub columns: Vec<(String, String)>,
    /// Protect only the columns that are named
    #[arg(long)]
    pub no_scan: bool,
    /// Take the exact list of columns from saved output of `scan`
    #[arg(long, value_name = "FILE")]
    pub rules: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Reading")]
pub struct Reading {
    /// The input's format, where its name does not tell
    #[arg(long, value_name = "FORMAT")]
    pub input_format: Option<String>,
    /// The encoding of text that is not UTF-8, such as windows-1252 or utf-16
    #[arg(long)]
    pub encoding: Option<String>,
    /// The CSV delimiter, if it is not found: one character, or `tab`
    #[arg(long, value_parser = delimiter)]
    pub delimiter: Option<char>,
    /// Read `"` in CSV as a character like any other
    #[arg(long)]
    pub no_quotes: bool,
    /// The line of the CSV header, if it is not found
    #[arg(long, value_name = "LINE", value_parser = clap::value_parser!(u64).range(1..))]
    pub header_line: Option<u64>,
    /// The CSV has no header; its columns are c1, c2, …
    #[arg(long, conflicts_with = "header_line")]
    pub no_header: bool,
    /// The type of a column of text: text, int, float, bool, decimal(p,s), date, timestamp, or date(%d/%m/%Y)
    #[arg(long = "type", value_name = "COLUMN=TYPE", value_parser = pair)]
    pub types: Vec<(String, String)>,
    /// Text that stands for NULL in CSV, such as NA
    #[arg(long = "null", value_name = "TEXT", allow_hyphen_values = true)]
    pub nulls: Vec<String>,
    /// Keys for Parquet that another program encrypted: lines of `id = hex`
    #[arg(long, value_name = "FILE")]
    pub input_keys: Option<PathBuf>,
}

/// At the last `=`, since a column's name may have one.
fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.rsplit_once('=')
        .map(|(column, value)| (column.to_owned(), value.to_owned()))
        .ok_or("it needs an = between the column and what follows")
}

fn address(text: &str) -> Result<Address, &'static str> {
    let found = || text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6);
    if text == "off" {
        Ok(Address(None))
    } else {
        found().map(|found| Address(Some(found))).ok_or("it must be HOST:PORT, or `off`")
    }
}

fn at_most(hours: u64) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| {
        let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
        if time.is_zero() || time.as_secs() > hours * 3600 {
            Err(format!("it must be above zero, and at most {hours}h"))
        } else {
            Ok(time)
        }
    }
}

/// In UTC, as SQL spells it.
fn moment(text: &str) -> Result<String, &'static str> {
    let ago = |age| chrono::Utc::now().checked_sub_signed(chrono::Duration::from_std(age).ok()?);
    let moment = arrow::compute::kernels::cast_utils::string_to_datetime(&chrono::Utc, text)
        .ok()
        .or_else(|| ago(humantime::parse_duration(text).ok()?));
    moment.map(|moment| moment.naive_utc().to_string()).ok_or("it must be a date, a time, or an age such as 15m")
}

fn delimiter(text: &str) -> Result<char, &'static str> {
    if matches!(text, "tab" | "\\t") {
        Ok('\t')
    } else {
        text.parse().map_err(|_| "it must be one character, or `tab`")
    }
}
