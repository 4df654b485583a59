use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use cloakroom_formats::Codec;

const ENVIRONMENT: &str = "\
Environment:
  CLOAKROOM_HOME      The folder of the catalog and tables [default: ~/.local/share/cloakroom]
  CLOAKROOM_ROOT_KEY  The root key's file [default: ~/.config/cloakroom/root.key]";

const PROTECT_EXAMPLES: &str = "\
Examples:
  cloakroom protect people.csv --table people
  cloakroom protect people.csv --table people --column ssn=ssn --column \"full name=name\" --column notes=drop
  cloakroom protect night.csv --table people --append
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
        /// The element that made the tokens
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
    },
    /// Work with keys
    #[command(subcommand)]
    Keys(KeysCommand),
}

#[derive(Subcommand)]
pub enum KeysCommand {
    /// Print the key of one encrypted file, with which another tool can read its tokens
    FileKey { file: String },
}

#[derive(Args)]
pub struct User {
    /// Act as this user, not as the operator
    #[arg(long = "as", value_name = "USER")]
    pub name: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Rendering {
    Table,
    Csv,
    /// An array of objects
    Json,
    /// An Arrow IPC stream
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
    #[arg(long, conflicts_with = "out")]
    pub append: bool,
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

fn delimiter(text: &str) -> Result<char, &'static str> {
    if matches!(text, "tab" | "\\t") {
        Ok('\t')
    } else {
        text.parse().map_err(|_| "it must be one character, or `tab`")
    }
}
