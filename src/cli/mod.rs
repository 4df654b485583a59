//! The `cloakroom` command. Results go to standard output; progress, notes and errors go to standard error.

mod arguments;
mod audit;
mod backend;
mod bulk;
mod demo;
mod grid;
mod jobs;
mod lines;
mod operations;
mod policy;
mod render;
mod serve;
mod sql;
mod sync;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};

use arguments::{Arguments, Command, KeysCommand, PolicyCommand, Resources, SyncCommand};
use backend::Backend;
use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser};
use cloakroom_formats::Formats;

use crate::error::refuse;
use crate::jobs::STACK_BYTES;
use crate::{Client, Creation, Direction, Error, Gateway, Home, Limits, Result, Session};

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
    let arguments = Arguments::try_parse().unwrap_or_else(|error| without_values(error).exit());
    // A panic's message can quote a value. Where a library panics on bad input, an error follows.
    static PANICKED_AT: Mutex<String> = Mutex::new(String::new());
    let panicked_at = || PANICKED_AT.lock().unwrap_or_else(PoisonError::into_inner);
    std::panic::set_hook(Box::new(move |panic| {
        *panicked_at() = panic.location().map(ToString::to_string).unwrap_or_default()
    }));
    let work = move || {
        // The usual limit of 1,024 open files is below what a gateway's connections or a large load may take.
        rlimit::increase_nofile_limit(u64::MAX)?;
        let runtime = runtime()?;
        let outcome = runtime.block_on(run(arguments.command, formats));
        // A thread may be waiting for standard input, or deep in a query that was abandoned.
        runtime.shutdown_background();
        outcome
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

/// A stray argument is often a value that was meant for standard input, and must not reach a log.
fn without_values(error: clap::Error) -> clap::Error {
    let stray = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let is_option = stray.starts_with('-') && stray.chars().all(|letter| letter == '-' || letter.is_ascii_alphabetic());
    if error.kind() != ErrorKind::UnknownArgument || is_option {
        return error;
    }
    let advice = "an argument is unexpected. Values go on standard input, and SQL there too or in one pair of quotes; see --help\n";
    clap::Error::raw(ErrorKind::UnknownArgument, advice)
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread().thread_stack_size(STACK_BYTES).enable_all().build()
}

async fn run(command: Command, formats: Formats) -> Result<()> {
    let (creation, limits) = match command {
        Command::Demo { keep, serve, http } => return demo::run(keep, http.0.filter(|_| serve)).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "cloakroom", &mut script);
            return Ok(io::stdout().write_all(&script)?);
        }
        Command::Scan(scan) => return bulk::scan(scan, &formats),
        Command::Policy(PolicyCommand::Decide { policy, request }) => return policy::decide(&policy, &request),
        _ if let Some(client) = Client::from_environment()? => {
            return as_user(command, |user| Backend::remote(client, user)).await;
        }
        Command::Serve(serve) => return serve::run(serve, formats).await,
        Command::Restore { folder } => return operations::restore(&folder, formats).await,
        Command::Verify { backup: Some(folder) } => {
            let findings = Gateway::verify_backup(&Home::from_environment()?, &folder, formats).await?;
            return operations::report(findings, "The backup is whole");
        }
        Command::Init { share_root_key: false } => (Creation::Asked, Limits::default()),
        Command::Init { share_root_key: true } => (Creation::SharingRootKey, Limits::default()),
        Command::Sql { ref resources, .. } => (Creation::IfNew, limits(resources)),
        Command::Unprotect(_)
        | Command::Detokenize { .. }
        | Command::Audit(_)
        | Command::Policy(_)
        | Command::Backup { .. }
        | Command::Verify { .. }
        | Command::Erase { .. }
        | Command::Export(_)
        | Command::Queue(_)
        | Command::Job(_)
        | Command::Keys(_) => (Creation::Never, Limits::default()),
        _ => (Creation::IfNew, Limits::default()),
    };
    let gateway = open(creation, formats, limits).await?;
    let outcome = with_root_key(command, &gateway).await;
    outcome.and(gateway.close().await)
}

async fn with_root_key(command: Command, gateway: &Gateway) -> Result<()> {
    match command {
        Command::Init { .. } if gateway.is_new() => {}
        Command::Init { .. } => {
            note!(
                "The home in {} is set up already. Its root key is {}.",
                gateway.home().name(),
                gateway.home().root_key
            )
        }
        Command::Protect(protect) => bulk::protect(protect, gateway.operator()).await?,
        Command::Unprotect(unprotect) => bulk::unprotect(unprotect, gateway.operator()).await?,
        Command::Attach(attach) => bulk::attach(attach, gateway.operator()).await?,
        Command::Audit(audit) if audit.verify => audit::verify(gateway).await?,
        Command::Keys(KeysCommand::FileKey { file }) => {
            writeln!(io::stdout(), "{}", *gateway.operator().file_key(&file).await?)?
        }
        Command::Keys(KeysCommand::Rotate(rotate)) => operations::rotate(rotate, gateway.operator()).await?,
        Command::Keys(KeysCommand::Destroy { key, version, abandon_copies }) => {
            gateway.operator().destroy_key(&key, version, abandon_copies).await?;
            note!("Destroyed version {version} of {key}. Earlier backups still have it.");
        }
        Command::Backup { folder } => operations::back_up(gateway, &folder).await?,
        Command::Verify { .. } => operations::report(gateway.verify().await?, "The home is whole")?,
        Command::Erase { element, dry_run, readmit } => {
            operations::erase(gateway.operator(), &element, dry_run, readmit).await?
        }
        Command::Sync { command } if !matches!(command, Some(SyncCommand::List(_))) => {
            sync::run(command, gateway).await?
        }
        Command::Export(export) => operations::export(export, gateway.operator()).await?,
        other => as_user(other, |user| Ok(Backend::Local(gateway.clone(), session(gateway, user)))).await?,
    }
    Ok(())
}

/// The commands that work the same on a home and through a gateway. `backend` is told whom `--as` names.
async fn as_user(command: Command, backend: impl FnOnce(Option<String>) -> Result<Backend>) -> Result<()> {
    match command {
        Command::Tokenize { element, user } => backend(user.name)?.convert_lines(Direction::Tokenize, &element).await,
        Command::Detokenize { element, user } => {
            backend(user.name)?.convert_lines(Direction::Detokenize, &element).await
        }
        Command::Sql { sql, output, user, queue, .. } => {
            sql::run(&backend(user.name)?.in_queue(queue.filter(|name| !name.is_empty())), sql, output).await
        }
        Command::Keys(KeysCommand::List(list)) => sql::script(&backend(None)?, "SHOW KEYS", list.output).await,
        Command::Sync { command: Some(SyncCommand::List(list)) } => {
            sql::script(&backend(None)?, "SHOW SOURCES", list.output).await
        }
        Command::Queue(command) => jobs::queue(&backend(None)?, command).await,
        Command::Job(command) => jobs::job(&backend(None)?, command).await,
        Command::Policy(command) => policy::run(&backend(None)?, command).await,
        Command::Audit(audit) if !audit.verify => audit::search(backend(audit.reader.clone())?, audit).await,
        _ => refuse!("this command needs the root key, and cannot go to a gateway; unset CLOAKROOM_URL"),
    }
}

async fn open(creation: Creation, formats: Formats, limits: Limits) -> Result<Gateway> {
    let gateway = Gateway::open(Home::from_environment()?, creation, formats, limits).await?;
    if gateway.is_new() {
        let home @ Home { folder, root_key, .. } = gateway.home();
        note!(
            "Made a new home in {}.\nIts root key is {}. Back up both, and keep them apart: nothing opens without the \
             two.",
            home.name(),
            root_key
        );
        if matches!(root_key, cloakroom_keys::Place::File(path) if path.starts_with(folder)) {
            note!("warning: the root key is inside the home, so a copy of that folder can be read.");
        }
    }
    Ok(gateway)
}

fn limits(Resources { memory, spill }: &Resources) -> Limits {
    Limits { memory_bytes: memory.0, spill_bytes: spill.0.min(i64::MAX as u64), ..Limits::default() }
}

fn session(gateway: &Gateway, user: Option<String>) -> Session {
    user.map_or_else(|| gateway.operator(), |user| gateway.session_of(&user))
}
