//! `scan`, `protect`, `unprotect` and `attach`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloakroom_formats::{ForeignKeys, Formats, PendingFile, declared_field};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use zeroize::Zeroizing;

use super::arguments::{Attach, Choosing, Protect, Reading, Scan, Unprotect, Writing};
use super::note;
use crate::error::refuse;
use crate::{Destination, Error, Input, Output, Report, Result, Rules, Session, Target, TextSettings};

pub fn scan(scan: Scan, formats: &Formats) -> Result<()> {
    let report = crate::scan(formats, &input(scan.inputs, scan.reading)?)?;
    report.skipped.iter().for_each(|cause| note!("not scanned: {cause}"));
    let rules = report.to_string();
    if let Some(path) = scan.out {
        let mut file = PendingFile::create(&path)?;
        file.write_all(rules.as_bytes())?;
        file.publish(false)?;
    }
    Ok(io::stdout().write_all(rules.as_bytes())?)
}

pub async fn protect(protect: Protect, session: Session) -> Result<()> {
    let Protect {
        inputs,
        table,
        append,
        again,
        replace,
        merge_on,
        cluster_by,
        out,
        no_encrypt,
        rejects,
        writing,
        choosing,
        reading,
    } = protect;
    let absolute = |path: &Option<PathBuf>| path.as_deref().map(std::path::absolute).transpose();
    if rejects.is_some() && absolute(&rejects)? == absolute(&out)? {
        refuse!("--rejects and --out name the same file");
    }
    let loses_descriptor = no_encrypt && out.as_deref() == Some(Path::new("-"));
    let rejects = rejects.map(|path| Output { overwrite: writing.overwrite, ..Output::file(path) });
    let (target, place) = match (table, out) {
        (Some(table), _) if append => (Target::Append { table: table.clone(), again }, format!("the table {table}")),
        (Some(table), _) if replace => {
            (Target::Replace(table.clone()), format!("the table {table}, in place of its rows"))
        }
        (Some(table), _) if !merge_on.is_empty() => {
            (Target::Merge { table: table.clone(), on: merge_on }, format!("the table {table}"))
        }
        (Some(table), _) => (Target::NewTable(table.clone()), format!("the new table {table}")),
        (None, out) => {
            let out = out.unwrap_or_default();
            (Target::File { output: output(&out, writing), encrypt: !no_encrypt }, shown(&out))
        }
    };
    let (input, rules) = (input(inputs, reading)?, Rules { cluster_by, ..rules(choosing) });
    let report =
        with_progress(session, async |session| session.protect(&input, &rules, &target, rejects.as_ref()).await)
            .await?;
    if report.skipped_files > 0 {
        note!(
            "Skipped {} that {place} has had already; give --again to add the rows a second time.",
            count(report.skipped_files as u64, "file")
        );
        if report.files == 0 {
            return Ok(());
        }
    }
    list(&report);
    note!("Wrote {} to {place}, {}.", rows(&report), if no_encrypt { "not encrypted" } else { "encrypted" });
    if report.erased_rows > 0 {
        note!("Left out {} of people who were erased.", count(report.erased_rows, "row"));
    }
    if loses_descriptor {
        note!(
            "A stream of tokens has no descriptor: `detokenize` reverses its values, but `unprotect` cannot read it."
        );
    }
    if let Some(Destination::File(path)) =
        rejects.map(|rejects| rejects.destination).filter(|_| report.rejected_rows > 0)
    {
        note!(
            "Set {} aside in {}; `cloakroom unprotect` gives them back.",
            count(report.rejected_rows as u64, "malformed row"),
            path.display()
        );
    }
    Ok(())
}

pub async fn unprotect(Unprotect { inputs, out, writing, input_format }: Unprotect, session: Session) -> Result<()> {
    let (input, output) =
        (Input { locations: inputs, format: input_format, ..Input::default() }, output(&out, writing));
    let report = with_progress(session, async |session| session.unprotect(&input, &output).await).await?;
    list(&report);
    note!("Wrote {} to {}, in the clear.", rows(&report), shown(&out));
    Ok(())
}

pub async fn attach(Attach { table, inputs, overwrite, choosing, reading }: Attach, session: Session) -> Result<()> {
    if reading.input_keys.is_some() {
        refuse!("files that another program encrypted cannot be attached; load them with `protect --input-keys`");
    }
    let report = session.attach(&table, &input(inputs, reading)?, &rules(choosing), overwrite).await?;
    list(&report);
    note!("Attached {} as the table {table}.", count(report.files as u64, "file"));
    Ok(())
}

/// The bar is drawn only on a terminal.
async fn with_progress(session: Session, work: impl AsyncFnOnce(Session) -> Result<Report>) -> Result<Report> {
    let style = ProgressStyle::with_template("{wide_bar} {binary_bytes}/{binary_total_bytes} {eta}");
    let bar = ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let drawn = bar.clone();
    let progress = move |done, total| {
        drawn.set_length(total);
        drawn.set_position(done);
    };
    let report = work(session.with_progress(Arc::new(progress))).await;
    bar.finish_and_clear();
    report
}

fn list(report: &Report) {
    let widest = |part: fn(&crate::Decision) -> &String| {
        report.decisions.iter().map(|decision| part(decision).chars().count()).max().unwrap_or(0)
    };
    let (left, middle) = (widest(|decision| &decision.column), widest(|decision| &decision.treatment));
    for decision in &report.decisions {
        note!("  {:left$}  {:middle$}  {}", decision.column, decision.treatment, decision.reason);
    }
    if report.decisions.is_empty() {
        note!("No column is tokenized.");
    }
}

fn rows(report: &Report) -> String {
    let from = if report.files > 1 { format!(" from {}", count(report.files as u64, "file")) } else { String::new() };
    count(report.rows, "row") + &from
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number), if number == 1 { "" } else { "s" })
}

pub fn shown(out: &Path) -> String {
    if out == Path::new("-") { "standard output".into() } else { out.display().to_string() }
}

pub fn output(out: &Path, Writing { overwrite, format, codec }: Writing) -> Output {
    let destination = match out.as_os_str().as_encoded_bytes() {
        b"-" => Destination::Stdout,
        [.., b'/'] => Destination::Folder(out.to_owned()),
        _ => Destination::File(out.to_owned()),
    };
    Output { destination, format, codec, overwrite }
}

fn rules(Choosing { columns, no_scan, rules }: Choosing) -> Rules {
    Rules { columns, file: rules, scan: !no_scan, cluster_by: None }
}

fn input(locations: Vec<String>, reading: Reading) -> Result<Input> {
    let Reading { input_format, encoding, delimiter, no_quotes, header_line, no_header, types, nulls, input_keys } =
        reading;
    let known_fields =
        types.iter().map(|(column, written)| Ok(declared_field(column, written)?)).collect::<Result<_>>()?;
    let text = TextSettings {
        encoding,
        delimiter,
        no_quotes,
        header_line: header_line.or(no_header.then_some(0)),
        nulls,
        known_fields,
        rejects: None,
    };
    let read_keys = |path: PathBuf| {
        let text = Zeroizing::new(std::fs::read_to_string(&path).map_err(Error::at_path(&path))?);
        Ok::<_, Error>(Arc::new(ForeignKeys::parse(&text).map_err(|error| error.in_file(&path.display().to_string()))?))
    };
    Ok(Input {
        locations,
        format: input_format,
        text,
        foreign_keys: input_keys.map(read_keys).transpose()?.unwrap_or_default(),
    })
}
