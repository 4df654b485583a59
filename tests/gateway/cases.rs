//! Runs the files in `cases/`, each in a new home that has the tables and users of `setup.slt`.
//!
//! Records have empty lines between them, and `#` starts a comment:
//!
//! - `load FILE RULES`, then the file's lines.
//! - `as USERS`, then SQL, and optionally `----` and the rows. Without ORDER BY, their order is free.
//! - `as USERS error TEXT`, then a statement on each line. Each must fail with TEXT in its message.
//! - `as USERS hides TEXT`, then a statement on each line. TEXT must be in neither its rows nor its error.

use std::path::Path;

use super::World;

#[tokio::test(flavor = "multi_thread")]
async fn every_case_holds() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gateway/cases");
    let (mut failures, mut statements) = (Vec::new(), 0);
    for path in
        folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| !path.ends_with("setup.slt"))
    {
        let world = World::new().await;
        let text =
            [folder.join("setup.slt"), path.clone()].map(|path| std::fs::read_to_string(path).unwrap()).join("\n");
        for record in text.split("\n\n") {
            let lines: Vec<&str> = record.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
            let Some((header, body)) = lines.split_first() else { continue };
            for outcome in run(&world, header, body).await {
                statements += 1;
                failures.extend(
                    outcome
                        .err()
                        .map(|failure| format!("{}: {header}\n{failure}", path.file_name().unwrap().display())),
                );
            }
        }
    }
    assert!(failures.is_empty() && statements > 300, "{statements} statements ran\n\n{}", failures.join("\n\n"));
}

async fn run(world: &World, header: &str, body: &[&str]) -> Vec<Result<(), String>> {
    let words: Vec<&str> = header.splitn(3, ' ').collect();
    let detail = words.get(2).copied().unwrap_or_default();
    if words[0] == "load" {
        world.load(words[1], detail, &body.join("\n")).await;
        return Vec::new();
    }
    let mut outcomes = Vec::new();
    for name in words[1].split(',') {
        let user = Some(name).filter(|&name| name != "operator");
        let Some((check, text)) = detail.split_once(' ') else {
            let mut parts = body.split(|&line| line == "----");
            let (sql, expected) = (parts.next().unwrap().join("\n"), parts.next());
            let order = |mut rows: Vec<String>| {
                if !sql.contains("ORDER BY") {
                    rows.sort();
                }
                rows
            };
            let expected = expected.map(|rows| order(rows.iter().map(|row| row.to_string()).collect()));
            let got = world.run(user, &sql).await.map(order);
            let holds = got.as_ref().is_ok_and(|rows| expected.is_none_or(|expected| expected == *rows));
            outcomes.push(if holds { Ok(()) } else { Err(format!("{name}: {sql}\ngave {got:?}")) });
            continue;
        };
        for sql in body {
            let got = world.run(user, sql).await.map(|rows| rows.join("\n")).map_err(|error| error.to_string());
            let holds = match (check, &got) {
                ("error", Err(message)) => message.contains(text),
                ("hides", Ok(shown) | Err(shown)) => !shown.contains(text),
                _ => false,
            };
            outcomes.push(if holds { Ok(()) } else { Err(format!("{name}: {sql}\ngave {got:?}")) });
        }
    }
    outcomes
}
