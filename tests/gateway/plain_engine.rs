//! For a user who may see everything, results equal the plain engine's on the clear data.

use std::fmt::Write;

use datafusion::prelude::SessionContext;

use super::{World, lines};

const QUERIES: &[&str] = &[
    "SELECT * FROM people",
    "SELECT count(*), count(ssn), count(DISTINCT ssn), min(ssn), max(born), sum(age), avg(age) FROM people",
    "SELECT id FROM people WHERE ssn > '500' AND name LIKE 'N1%' OR age BETWEEN 30 AND 40",
    "SELECT id, name FROM people ORDER BY ssn NULLS FIRST, id LIMIT 7 OFFSET 3",
    "SELECT region, born, count(*) FROM people GROUP BY ROLLUP (region, born) HAVING count(*) > 1",
    "SELECT region, name, grouping(name), max(age) FROM people GROUP BY GROUPING SETS ((region), (region, name))",
    "SELECT id, rank() OVER (PARTITION BY region ORDER BY born), lag(name) OVER (ORDER BY id) FROM people",
    "SELECT id, sum(age) OVER (ORDER BY age RANGE BETWEEN 2 PRECEDING AND CURRENT ROW) FROM people",
    "SELECT a.id, b.id FROM people a JOIN people b ON a.ssn = b.ssn AND a.id < b.id",
    "SELECT a.id, b.name FROM people a FULL JOIN people b ON a.age = b.id AND b.region = 'r1'",
    "SELECT id FROM people a WHERE EXISTS (SELECT 1 FROM people b WHERE b.name = a.name AND b.age > a.age)",
    "SELECT id, (SELECT max(age) FROM people b WHERE b.name = a.name) FROM people a",
    "SELECT id FROM people WHERE ssn NOT IN (SELECT ssn FROM people WHERE age > 70 AND ssn IS NOT NULL)",
    "SELECT id FROM people WHERE age > ALL (SELECT age FROM people b WHERE id < 30 AND age < 60)",
    "SELECT name FROM people WHERE id < 50 UNION SELECT region FROM people EXCEPT SELECT 'r0'",
    "SELECT ssn FROM people WHERE id < 99 INTERSECT SELECT ssn FROM people WHERE id > 99",
    "SELECT DISTINCT ON (region) region, name FROM people ORDER BY region, born, id",
    "SELECT CASE name WHEN 'N1' THEN ssn ELSE coalesce(note, upper(name)) END, born + INTERVAL '1 day' FROM people",
    "SELECT unnest(string_to_array(ssn, '-')), named_struct('a', age)['a'] FROM people WHERE id < 9",
    "SELECT note, array_agg(id ORDER BY id), string_agg(name, '' ORDER BY id) FILTER (WHERE age > 50) FROM people \
     GROUP BY 1",
    "WITH RECURSIVE r AS (SELECT id, age FROM people WHERE id = 1 UNION ALL SELECT p.id, p.age + r.age FROM r JOIN people p ON p.id = r.id + 40) SELECT * FROM r",
    "SELECT p.id, x.n FROM people p, LATERAL (SELECT count(*) n FROM people q WHERE q.name = p.name) x",
    "SELECT id FROM people, generate_series(1, 3) WHERE id = value AND born < current_date",
    "SELECT id FROM people WHERE id >= 150 AND region IN ('r1', 'r2') OR id = 5 OR region IS NULL",
];

#[tokio::test(flavor = "multi_thread")]
async fn a_user_who_sees_everything_gets_the_plain_engines_answers() {
    let (world, mut random, mut values) = (World::new().await, fastrand::Rng::with_seed(1), Vec::new());
    for file in 0..4 {
        let mut csv = "id,ssn,name,region,age,born,note\n".to_owned();
        for id in 50 * file..50 * (file + 1) {
            let ssn = format!("{0:03}-00-{0:04}", 9 * random.u32(..110));
            let born = format!("19{}-0{}-2{}", random.u32(50..60), random.u32(1..10), random.u32(..9));
            let cells = [
                ssn,
                format!("N{}", random.u32(..30)),
                format!("r{}", random.u32(..4)),
                random.u32(1..90).to_string(),
                born,
                format!("n{}", id % 3),
            ];
            let cells = cells.map(|cell| (random.u8(..) > 12).then_some(cell));
            writeln!(csv, "{id},{}", cells.clone().map(Option::unwrap_or_default).join(",")).unwrap();
            values.push(format!(
                "({id}, {})",
                cells.map(|cell| cell.map_or("NULL".into(), |cell| format!("'{cell}'"))).join(", ")
            ));
        }
        world.load("people.csv", "ssn=ssn, name=name, age=integer, born=date, note=gcm", &csv).await;
    }
    world.run(None, "CREATE USER u; GRANT SELECT, REVEAL ON people TO u").await.unwrap();
    let plain = SessionContext::new();
    let columns = "id BIGINT, ssn TEXT, name TEXT, region TEXT, age BIGINT, born DATE, note TEXT";
    plain.sql(&format!("CREATE TABLE people ({columns}) AS VALUES {}", values.join(", "))).await.unwrap();
    for query in QUERIES {
        let mut ours = world.run(Some("u"), query).await.map_err(|error| format!("{query}: {error}")).unwrap();
        let mut theirs = lines(&plain.sql(query).await.unwrap().collect().await.unwrap());
        ours.sort();
        theirs.sort();
        assert!(ours == theirs && !ours.is_empty(), "{query}\n{ours:?}\n{theirs:?}");
    }
}
