//! The plugin for DataFusion, against a gateway on loopback.

use cloakroom::{Client, Login, Server, ServerOptions};
use datafusion::prelude::SessionContext;

use super::{World, lines};

const POLICY: &str = "
    CREATE USER sam PASSWORD 'correct horse battery';
    GRANT SELECT ON people TO sam WHERE id < 900;  DENY SELECT ON people (note) TO sam;
    GRANT REVEAL ON people (card) TO sam MASKED WITH last(4);
    CREATE USER otto PASSWORD 'correct horse battery';
    GRANT SELECT ON people TO otto;  GRANT TOKENIZE ON ELEMENT phone TO otto;  GRANT REVEAL ON ELEMENT phone TO otto";

async fn serve() -> (World, String) {
    let world = World::new().await;
    let row = |id: usize| {
        let region = ["north", "south", "o'hare", ""][id % 4];
        format!("{id},900-12-{id:04},4111 1111 1111 1111,{region},{},n{id}\n", 40_000 + id)
    };
    let text = "id,ssn,card,region,income,note\n".to_owned() + &(0..1000).map(row).collect::<String>();
    world.load("people.csv", "ssn=ssn, card=card, income=integer", &text).await;
    world.run(None, POLICY).await.unwrap();
    let http = Some(([127, 0, 0, 1], 0).into());
    let options = ServerOptions { http, postgres: None, flight: None, tls: None, connections: 100 };
    let server = Server::bind(world.gateway.clone(), options).await.unwrap();
    let url = server.urls().unwrap().remove(0).1;
    tokio::spawn(server.run(std::future::pending()));
    (world, url)
}

async fn context_of(user: &str, url: &str) -> SessionContext {
    let login = Login::Password { user: user.into(), password: "correct horse battery".to_owned().into() };
    let (client, context) = (Client::new(url, login, None).unwrap(), SessionContext::new());
    context.register_table("people", client.table("people", false).await.unwrap()).unwrap();
    client.functions().into_iter().for_each(|function| context.register_udf(function));
    context
}

async fn run(context: &SessionContext, sql: &str) -> datafusion::error::Result<Vec<String>> {
    Ok(lines(&context.sql(sql).await?.collect().await?))
}

#[tokio::test(flavor = "multi_thread")]
async fn it_gives_what_the_gateway_would_and_no_more() {
    let (world, url) = serve().await;
    let sam = context_of("sam", &url).await;
    for sql in [
        "SELECT * FROM people ORDER BY id",
        "SELECT count(*) FROM people",
        "SELECT id, card FROM people WHERE region = 'o''hare' AND id BETWEEN 890 AND 910 ORDER BY id",
        "SELECT id FROM people WHERE region NOT IN ('north', 'south') OR region IS NULL ORDER BY id",
        "SELECT region, count(DISTINCT ssn) FROM people WHERE card LIKE '%1111' GROUP BY region ORDER BY region",
    ] {
        let expected = world.run(Some("sam"), sql).await.unwrap();
        assert!(!expected.is_empty());
        assert_eq!(run(&sam, sql).await.unwrap(), expected, "{sql}");
    }
    assert_eq!(run(&sam, "SELECT max(id), min(card) FROM people").await.unwrap(), ["899 | **** **** **** 1111"]);
    assert_eq!(run(&sam, "SELECT id FROM people LIMIT 7").await.unwrap().len(), 7);
    for refused in
        ["SELECT note FROM people", "SELECT sum(income) FROM people", "SELECT detokenize('ssn', ssn) FROM people"]
    {
        assert!(run(&sam, refused).await.is_err(), "{refused}");
    }
    world.run(None, "REVOKE SELECT ON people FROM sam").await.unwrap();
    assert!(run(&sam, "SELECT id FROM people").await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn its_functions_convert_under_the_users_grants() {
    let (world, url) = serve().await;
    let (otto, tokenize) = (context_of("otto", &url).await, "tokenize('phone', '202-555-0143')");
    let token = run(&otto, &format!("SELECT {tokenize}")).await.unwrap();
    assert_eq!(token, world.run(Some("otto"), &format!("SELECT {tokenize}")).await.unwrap());
    assert_ne!(token, ["202-555-0143"]);
    assert_eq!(run(&otto, &format!("SELECT detokenize('phone', {tokenize})")).await.unwrap(), ["202-555-0143"]);
    let twice = run(&otto, "SELECT tokenize('phone', ssn) FROM people").await.unwrap_err();
    assert!(twice.to_string().contains("never tokens"), "{twice}");
}
