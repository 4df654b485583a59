"""Times single queries and planning through a running gateway, beside plain DataFusion in this process.

Run it through `benches/run`. An answer that is not DataFusion's ends the run.

  people    Queries on a table with six protected columns, as a user who may reveal them all, over Arrow and HTTP.
            Each time is the best of its runs. The values revealed are those that EXPLAIN ANALYZE counts.
  planning  A small query among many tables, users and grants, for a user with a role, a row filter and a mask. A
            gateway cannot be asked to plan and no more, so our times hold the rest of a request too: the login
            check, the audit record and the answer. Only the round trip of `/healthz` is taken off. Times are medians.
"""

import argparse
import contextlib
import http.client
import json
import statistics
import sys
from functools import partial

import datafusion
import harness
import httpx
import people
import pyarrow
import pyarrow.parquet
from harness import ARROW, Cloakroom, Work, at_most, heading, row

PROTECTED = ["name", "email", "ssn", "card", "phone", "born"]
SMALL_QUERY = "SELECT region, count(*) FROM t0 WHERE visits > 7 AND ssn IS NOT NULL GROUP BY region"


def streamed_rows(client: httpx.Client, sql: str) -> int:
    """Decodes each batch and lets it go. `http.client` costs less than `httpx` on a large body."""
    with contextlib.closing(connect(client)) as connection:
        return sum(map(len, pyarrow.ipc.open_stream(post(connection, client, sql))))


def connect(client: httpx.Client) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(client.base_url.host, client.base_url.port)


def post(connection: http.client.HTTPConnection, client: httpx.Client, sql: str) -> http.client.HTTPResponse:
    headers = {"Authorization": client.headers["Authorization"], "Content-Type": "application/json", "Accept": ARROW}
    connection.request("POST", "/v1/sql", json.dumps({"sql": sql}).encode(), headers)
    answer = connection.getresponse()
    if answer.status != 200:
        sys.exit(f"{sql}\n{answer.read().decode()}")
    return answer


def values_revealed(client: httpx.Client, sql: str) -> int:
    last = harness.query(client, f"EXPLAIN ANALYZE {sql}").to_pylist()[-1]
    if last["plan_type"] != "Values revealed":
        sys.exit("EXPLAIN ANALYZE does not count the values revealed")
    return int(last["plan"])


def same_rows(ours: pyarrow.Table, theirs: pyarrow.Table) -> bool:
    return bool(ours.cast(plain := without_views(theirs)).sort_by("id") == theirs.cast(plain).sort_by("id"))


def without_views(table: pyarrow.Table) -> pyarrow.Schema:
    """pyarrow cannot sort string views."""
    view = pyarrow.string_view()
    return pyarrow.schema((field.name, "large_string" if field.type == view else field.type) for field in table.schema)


def on_people(cloakroom: Cloakroom, arguments: argparse.Namespace) -> None:
    people.provide(arguments)
    cloakroom("protect", "people.parquet", "--table=people", *people.SIX_COLUMNS)
    cloakroom("protect", "people.parquet", "--table=clustered", "--cluster-by=ssn", *people.SIX_COLUMNS)
    cloakroom("sql", "CREATE USER ana; GRANT SELECT, REVEAL ON people TO ana; GRANT SELECT, REVEAL ON clustered TO ana")
    fusion = datafusion.SessionContext()
    for table in ["people", "clustered"]:
        fusion.register_parquet(table, "people.parquet")
    ssns = pyarrow.parquet.read_table("people.parquet", columns=["ssn"])["ssn"]
    lookup = f"WHERE ssn = '{ssns[len(ssns) // 2]}'"
    queries = {
        "`WHERE ssn = '…'`": (f"SELECT * FROM people {lookup}", None),
        "The same, after `--cluster-by ssn`": (f"SELECT * FROM clustered {lookup}", None),
        "`ORDER BY income LIMIT 10`": ("SELECT * FROM people ORDER BY income, id LIMIT 10", None),
        "Every row": ("SELECT * FROM people", 2.5),
    }
    heading("`SELECT *`", "Seconds:", "DataFusion's:", "Ratio:", "Target", "Rows:", "Values revealed:", "Target")
    with cloakroom.serve() as gateway, gateway.client(cloakroom.api_key("ana")) as client:
        for job, (sql, target) in queries.items():
            expected = fusion.sql(sql).to_arrow_table()
            if not same_rows(harness.query(client, sql), expected):
                sys.exit(f"{job}: the answer is not DataFusion's")
            rows, revealed = len(expected), values_revealed(client, sql)
            del expected
            works: dict[str, Work] = {
                "ours": partial(streamed_rows, client, sql),
                "theirs": partial(lambda sql: fusion.sql(sql).collect(), sql),
            }
            ours, theirs = harness.in_turns(works, arguments.runs).values()
            times = [f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}", at_most(target, ours / theirs)]
            row(job, *times, f"{rows:,}", f"{revealed:,}", at_most(rows * len(PROTECTED), revealed))


def fill_catalog(cloakroom: Cloakroom, tables: int) -> None:
    """Ten users and ten grants for each table. Only `t0` has rows."""
    people.write(small := harness.absolute("small.parquet"), 100)
    cloakroom("protect", small, "--table=t0", *people.THREE_COLUMNS)
    columns = "id BIGINT, ssn TEXT PROTECTED WITH ssn, region TEXT, visits INT"
    cloakroom("sql", stdin="".join(f"CREATE TABLE t{number} ({columns});" for number in range(1, tables)))
    policy = []
    for table in range(tables):
        role, users = f"r{table}", [f"u{table * 10 + number}" for number in range(10)]
        policy += [f"CREATE ROLE {role}", *(f"CREATE USER {user}" for user in users)]
        policy.append(f"GRANT {role} TO {', '.join(users)}")
        policy.append(f"GRANT SELECT ON t{table} TO {role} WHERE region <> 'nowhere'")
        policy.append(f"GRANT REVEAL ON t{table} (ssn) TO {role} MASKED WITH last(4)")
        policy.append(f"GRANT REVEAL ON t{table} (ssn) TO {', '.join(users[2:])}")
    (script := harness.absolute("policy.sql")).write_text(";\n".join(policy))
    cloakroom("policy", "apply", script)


def planning(cloakroom: Cloakroom, arguments: argparse.Namespace) -> None:
    tables = arguments.tables
    fill_catalog(cloakroom, tables)
    fusion, explain = datafusion.SessionContext(), f"EXPLAIN {SMALL_QUERY}"
    for number in range(tables):
        fusion.register_parquet(f"t{number}", "small.parquet")
    with (
        cloakroom.serve() as gateway,
        gateway.client(cloakroom.api_key("u0")) as client,
        contextlib.closing(connect(client)) as connection,
    ):

        def round_trip() -> None:
            connection.request("GET", "/healthz")
            connection.getresponse().read()

        answers = [harness.query(client, SMALL_QUERY).to_pylist(), fusion.sql(SMALL_QUERY).to_pylist()]
        if len({frozenset(tuple(found.values()) for found in answer) for answer in answers}) > 1:
            sys.exit("planning: the answer is not DataFusion's")
        works: dict[str, Work] = {
            "round trip": round_trip,
            "our explain": lambda: post(connection, client, explain).read(),
            "our run": lambda: post(connection, client, SMALL_QUERY).read(),
            "their explain": lambda: fusion.sql(explain).collect(),
            "their plan": lambda: fusion.sql(SMALL_QUERY).execution_plan(),
            "their run": lambda: fusion.sql(SMALL_QUERY).collect(),
        }
        times = harness.in_turns(works, arguments.runs * 60, statistics.median)
    print(f"With {tables:,} tables, {tables * 10:,} users and {tables * 10:,} grants. ", end="")
    print(f"A round trip of {times['round trip'] * 1000:.2f} ms is taken off ours.\n")
    heading("Ours", "Milliseconds:", "DataFusion's", "Milliseconds:", "Ratio:", "Target")
    for job, our_work, peer, their_work, target in [
        ("`EXPLAIN`", "our explain", "`EXPLAIN`", "their explain", 2),
        ("`EXPLAIN`", "our explain", "Planning alone, with no text", "their plan", None),
        ("The whole query", "our run", "The whole query", "their run", None),
    ]:
        ours, theirs = (times[our_work] - times["round trip"]) * 1000, times[their_work] * 1000
        row(job, f"{ours:.2f}", peer, f"{theirs:.2f}", f"{ours / theirs:.2f}", at_most(target, ours / theirs))


JOBS = {"people": on_people, "planning": planning}


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_jobs(parser, list(JOBS))
    people.add_options(parser)
    parser.add_argument("--tables", type=int, default=1000, help="for planning, with ten users and grants for each")
    parser.add_argument("--runs", type=int, default=5, help="of each query; planning takes sixty times as many")
    arguments = parser.parse_intermixed_args()
    for name in arguments.jobs:
        with harness.scratch(arguments.binary) as cloakroom:
            JOBS[name](cloakroom, arguments)
        print()


if __name__ == "__main__":
    main()
