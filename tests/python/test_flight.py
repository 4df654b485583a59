"""Flight SQL, through the ADBC driver."""

from datetime import date, datetime
from decimal import Decimal

import adbc_driver_flightsql.dbapi as flightsql
import pyarrow as pa
import pytest
from clients import CROWD, FAILS_LATE, SSNS, Flight, Refused, api_key, as_rows, crowd_row, flight, new_user, ok, post


def fetch(connection, sql, parameters=None):
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)
        return cursor.fetch_arrow_table()


def partitions(connection, sql):
    with connection.cursor() as cursor:
        return cursor.adbc_execute_partitions(sql)[0]


def read(connection, partition):
    with connection.cursor() as cursor:
        cursor.adbc_read_partition(partition)
        return as_rows(cursor.fetch_arrow_table())


@pytest.mark.parametrize("sql", ["SELECT * FROM people", "SELECT * FROM people WHERE false", "SHOW TABLES"])
def test_a_result_equals_the_commands(gateway, sql):
    with flight(gateway, "sam") as sam, sam.cursor() as cursor:
        table = fetch(sam, sql)
        assert table.to_pydict() == gateway.cr.query(sql, "sam").to_pydict()
        assert cursor.adbc_execute_schema(sql) == table.schema


def test_fields_say_how_they_are_shown(gateway):
    with flight(gateway, "sam") as sam:
        schema = fetch(sam, "SELECT ssn, name FROM people").schema
    assert [field.metadata[b"cloakroom.shown_as"] for field in schema] == [b"mask", b"token"]


def test_a_prepared_statement_takes_new_parameters_of_any_type(gateway):
    values = [7, -1.5, "it's", True, None, b"\x00\xff", date(2020, 2, 29), datetime(2020, 1, 1, 2), Decimal("1.50")]
    with flight(gateway, "otto") as otto, otto.cursor() as cursor:
        assert [as_rows(fetch(otto, "SELECT $1", [value]))[0][0] for value in values] == values
        sql = "SELECT id FROM people WHERE ssn = ? AND id < ?"
        assert len(cursor.adbc_prepare(sql)) == 2
        for parameters, expected in [([SSNS[0], 9], [(1,)]), ([SSNS[1], 9], [(2,)]), ([SSNS[1], 2], [])]:
            cursor.execute(sql, parameters)
            assert cursor.fetchall() == expected


def test_an_update_runs_once_and_preparing_it_does_not_run_it(gateway):
    def roles():
        return set(gateway.cr.query("SHOW ROLES")["name"].to_pylist()) - {"reader"}

    with flight(gateway, new_user(gateway, "ADMIN")) as admin, admin.cursor() as cursor:
        cursor.adbc_prepare("CREATE ROLE prepared")
        cursor.executescript("CREATE ROLE updated")
        fetch(admin, "CREATE ROLE queried")
    assert roles() == {"updated", "queried"}


@pytest.mark.parametrize(("user", "step"), [("otto", 1), ("nora", 3)])
def test_a_plain_scan_has_an_endpoint_for_each_group_of_splits(gateway, user, step):
    sql = "SELECT * FROM crowd WHERE id >= 30000"
    with flight(gateway, user) as planner, flight(gateway, user) as reader:
        parts = [read(reader, partition) for partition in partitions(planner, sql)]
        assert len(partitions(planner, "SELECT count(*) FROM crowd")) == 1
    assert len(parts) == len(ok(post(gateway, user, "/v1/plan", {"sql": sql}))["tickets"]) > 1
    assert sum(parts, []) == [crowd_row(number) for number in range(30_000, CROWD, step)]


def test_a_ticket_needs_its_own_users_login_and_grants(gateway):
    user = new_user(gateway, "SELECT ON people")
    with flight(gateway, user) as owner, flight(gateway, "otto") as otto, flight(gateway, None) as nobody:
        [partition] = partitions(owner, "SELECT id FROM people")
        for other in [otto, nobody]:
            with pytest.raises(flightsql.Error, match="UNAUTH"):
                read(other, partition)
        assert read(owner, partition) == [(1,), (2,), (3,)]
        gateway.cr("sql", f"REVOKE SELECT ON people FROM {user}")
        with pytest.raises(flightsql.Error, match="UNAUTHORIZED"):
            read(owner, partition)


def test_an_api_key_is_a_login_and_every_call_needs_one(gateway):
    user = new_user(gateway)
    with flight(gateway, api_key(gateway, user)) as keyed, flight(gateway, None) as nobody:
        assert as_rows(fetch(keyed, "SELECT current_user")) == [(user,)]
        for call in [lambda: fetch(nobody, "SELECT 1"), nobody.adbc_get_objects, nobody.adbc_get_table_types]:
            with pytest.raises(flightsql.Error, match="UNAUTHENTICATED"):
                call()


def test_the_listings_hold_only_what_the_user_may_select(gateway):
    def tables(connection, **filters):
        [catalog] = connection.adbc_get_objects(**filters).read_all().to_pylist()
        found = [table for schema in catalog["catalog_db_schemas"] for table in schema["db_schema_tables"]]
        return {table["table_name"]: [column["column_name"] for column in table["table_columns"]] for table in found}

    people = ["id", "ssn", "name", "born", "region"]
    with flight(gateway, "nora") as nora, flight(gateway, "eve") as eve:
        assert tables(nora) == {"crowd": ["id", "ssn", "name", "region"], "people": people}
        assert tables(nora, table_name_filter="p_op%") == {"people": people}
        assert tables(nora, table_types_filter=["VIEW"]) == tables(eve) == {}
        assert nora.adbc_get_table_types() == ["TABLE", "VIEW"]
        assert nora.adbc_get_table_schema("people").field("born").type == pa.date32()
        assert nora.adbc_get_info()["vendor_name"].lower() == "cloakroom"
        with pytest.raises(flightsql.Error, match="NOT_FOUND"):
            eve.adbc_get_table_schema("people")


def test_an_error_in_mid_stream_reaches_the_reader(gateway):
    with Flight(gateway, "ana") as ana:
        pieces = ana.pieces(FAILS_LATE)
        assert len(next(pieces)) > 0
        with pytest.raises(Refused, match="division by zero"):
            list(pieces)
