//! The `cloakroom` command. Results go to standard output; progress, notes and errors go to standard error.

mod arguments;
mod bulk;
mod demo;
mod lines;
mod render;
mod sql;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};

use arguments::{Arguments, Command, KeysCommand};
use clap::Parser;
use cloakroom_formats::Formats;

use crate::{Creation, Error, Gateway, Home, Result, Session};

/// The engine and the guard recurse over a statement's tree. Untouched stack costs no memory.
const STACK_BYTES: usize = 256 << 20;

/// Prints a note. A closed standard error is no reason to stop.
macro_rules! note {
    ($($message:tt)*) => {{
        let line = $crate::cli::render::printable(&format!($($message)*), true) + "\n";
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}
use note;

pub fn main() -> ExitCode {
    main_with(Formats::default())
}

/// The command, with more formats than the built-in ones.
pub fn main_with(formats: Formats) -> ExitCode {
    let arguments = Arguments::parse();
    // A panic's message can quote a value. Where a library panics on bad input, an error follows.
    static PANICKED_AT: Mutex<String> = Mutex::new(String::new());
    let panicked_at = || PANICKED_AT.lock().unwrap_or_else(PoisonError::into_inner);
    std::panic::set_hook(Box::new(move |panic| {
        *panicked_at() = panic.location().map(ToString::to_string).unwrap_or_default()
    }));
    let work = move || {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().thread_stack_size(STACK_BYTES).enable_all().build()?;
        runtime.block_on(run(arguments.command, formats))
    };
    let outcome =
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map_err(Error::from).and_then(|thread| {
            thread.join().unwrap_or_else(|_| {
                Err(Error::Invalid(format!(
                    "an internal error at {} stopped the command; please report it",
                    panicked_at()
                )))
            })
        });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as with `| head`. The shell's code for that is 141.
        Err(Error::Io(error) | Error::Formats(cloakroom_formats::Error::Io(error)))
            if error.kind() == io::ErrorKind::BrokenPipe =>
        {
            ExitCode::from(141)
        }
        Err(error) => {
            note!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command, formats: Formats) -> Result<()> {
    let open = async |creation| open(creation, formats.clone()).await;
    match command {
        Command::Demo { keep } => demo::run(keep).await,
        Command::Init { share_root_key } => {
            let gateway = open(if share_root_key { Creation::SharingRootKey } else { Creation::IfNew }).await?;
            if !gateway.is_new() {
                note!(
                    "The home {} is set up already. Its root key is {}.",
                    gateway.home().folder.display(),
                    gateway.home().root_key.display()
                );
            }
            Ok(())
        }
        Command::Scan(scan) => bulk::scan(scan, &formats),
        Command::Protect(protect) => bulk::protect(protect, open(Creation::IfNew).await?.operator()).await,
        Command::Unprotect(unprotect) => bulk::unprotect(unprotect, open(Creation::Never).await?.operator()).await,
        Command::Attach(attach) => bulk::attach(attach, open(Creation::IfNew).await?.operator()).await,
        Command::Tokenize { element, user } => {
            lines::convert(&session(&open(Creation::IfNew).await?, user.name).tokenizer(&element).await?)
        }
        Command::Detokenize { element, user } => {
            lines::convert(&session(&open(Creation::Never).await?, user.name).detokenizer(&element).await?)
        }
        Command::Sql { sql, output, user } => {
            sql::run(&session(&open(Creation::IfNew).await?, user.name), sql, output).await
        }
        Command::Keys(KeysCommand::FileKey { file }) => {
            let key = open(Creation::Never).await?.operator().file_key(&file).await?;
            Ok(writeln!(io::stdout(), "{}", *key)?)
        }
    }
}

async fn open(creation: Creation, formats: Formats) -> Result<Gateway> {
    let gateway = Gateway::open(Home::from_environment()?, creation, formats).await?;
    if gateway.is_new() {
        let Home { folder, root_key } = gateway.home();
        note!(
            "Made a new home in {}.\nIts root key is {}. Back up both, and keep them apart: nothing opens without the \
             two.",
            folder.display(),
            root_key.display()
        );
        if root_key.starts_with(folder) {
            note!("warning: the root key is inside the home, so a copy of that folder can be read.");
        }
    }
    Ok(gateway)
}

fn session(gateway: &Gateway, user: Option<String>) -> Session {
    user.map_or_else(|| gateway.operator(), |user| gateway.session_of(&user))
}
