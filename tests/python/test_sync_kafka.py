"""Users from Kafka topics, at librdkafka's mock cluster."""

import random
import time

import pytest
from clients import PASSWORD, Postgres, Refused
from directories import STAFF, Broker, becomes, key_of

pytest_plugins = ["directories"]


@pytest.fixture
def kafka():
    with Broker() as broker:
        yield broker


def with_schema(payload):
    return {"schema": {"type": "struct", "fields": []}, "payload": payload}


def envelope(operation, before, after):
    return {"before": before, "after": after, "op": operation, "source": {"table": "any"}, "ts_ms": 1}


FORMS = {
    "plain": lambda row: (key_of(row), row),
    "no key": lambda row: (None, row),
    "connect": lambda row: (with_schema(key_of(row)), with_schema(row)),
    "debezium": lambda row: (key_of(row), envelope("u", row | {"valid": not row["valid"]}, row)),
    "debezium snapshot": lambda row: (with_schema(key_of(row)), with_schema(envelope("r", None, row))),
}


def test_each_change_is_enforced_on_an_open_connection(site, kafka):
    site.follow(kafka)(f"ALTER USER ana PASSWORD '{PASSWORD}'")
    with Postgres(site.gateway, "ana") as ana:
        kafka.put("party", id=1, name="ana", region="south")
        becomes(lambda: ana.rows("SELECT id FROM people ORDER BY id"), [(3,), (4,)])
        kafka.put("party_role", party_id=1, role_id=1, valid=False)
        becomes(site.allowed, {"bo"})
        with pytest.raises(Refused, match="people"):
            ana.rows("SELECT id FROM people")
        kafka.put("party", id=1, name="ana", valid=False)
        site.sync()
        with pytest.raises(Refused):
            ana.rows("SELECT 1")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_message(site, kafka, form):
    site.follow(kafka)
    kafka.send("party", FORMS[form](kafka.row(id=4, name="di", region="north")))
    kafka.send("role", FORMS[form](kafka.row(id=3, name="intern")))
    links = [{"party_id": 4, "member_role_id": None, "role_id": 3}, {"member_role_id": 3, "role_id": 1}]
    kafka.send("party_role", *(FORMS[form](kafka.row(**link)) for link in links))
    kafka.send("party_role", FORMS[form](kafka.row(party_id=1, role_id=1, valid=False)))
    becomes(site.allowed, {"bo", "di"})
    assert site.session("di").ids() == [1, 2]
    assert site.source()["problem"] is None


def test_each_form_of_delete(site, kafka):
    deletes = [
        lambda n: ({"id": n}, None),
        lambda n: (n, None),
        lambda n: (str(n), None),
        lambda n: (with_schema({"id": n}), None),
        lambda n: (with_schema(n), None),
        lambda n: ({"id": n}, {"schema": None, "payload": None}),
        lambda n: ({"id": n}, envelope("d", {"id": n, "name": "", "valid": True, "updated_at": 0}, None)),
        lambda n: ({"id": n}, with_schema(envelope("d", None, None))),
    ]
    names = {f"u{number}" for number in range(10, 10 + len(deletes))}
    for name in names:
        kafka.hire(int(name[1:]), name)
    site.follow(kafka).sync()
    assert site.allowed(names) == names
    kafka.send("party", *(delete(number) for number, delete in enumerate(deletes, 10)))
    becomes(lambda: site.allowed(names), set())
    kafka.send("party_role", ({"role_id": 1, "party_id": 1}, None), ({"party_id": 77, "role_id": 1}, None))
    becomes(site.allowed, {"bo"})
    kafka.send("role", ({"id": 2}, None))
    becomes(site.allowed, set())
    kafka.put("role", id=2, name="senior")
    becomes(site.allowed, {"bo"})


def test_a_link_with_an_id_of_its_own_is_deleted_by_it(site, kafka):
    site.follow(kafka)
    for name in [b"first", b"second"]:
        kafka.send("party_role", (name, kafka.row(id=name.decode(), party_id=3, role_id=1)))
    kafka.send("party_role", (b"first", None))
    site.sync()
    assert site.allowed() == {"ana", "bo", "cy"}
    kafka.send("party_role", (b"second", None))
    becomes(site.allowed, {"ana", "bo"})


@pytest.mark.parametrize(
    "times",
    [
        [1_800_000_000_001, 1_800_000_000_002],
        [1_800_000_000_000_001, 1_800_000_000_000_002],
        ["2027-01-01T12:00:00+05:00", "2027-01-01T08:00:00Z"],
        ["2027-01-01 08:00:00", "2027-01-01 08:00:00.5"],
    ],
    ids=["milliseconds", "microseconds", "zones", "text"],
)
def test_an_older_or_repeated_row_is_ignored_even_after_a_restart(open_site, kafka, times):
    site = open_site().follow(kafka)
    older = ({"id": 1}, kafka.row(id=1, name="ana", updated_at=times[0]))
    newer = ({"id": 1}, kafka.row(id=1, name="ana", valid=False, updated_at=times[1]))
    kafka.send("party", newer, older, newer, older)
    site.sync()
    assert site.allowed() == {"bo"}
    site.gateway.kill()
    kafka.send("party", older)
    site.sync()
    assert open_site().allowed() == {"bo"}


def test_a_repeated_row_does_not_undo_its_tombstone(site, kafka):
    row = ({"id": 1}, kafka.row(id=1, name="ana"))
    kafka.send("party", row)
    site.follow(kafka)
    kafka.send("party", ({"id": 1}, None), row)
    site.sync()
    assert site.allowed() == {"bo"}
    kafka.put("party", id=1, name="ana")
    becomes(site.allowed, {"ana", "bo"})


def test_a_link_may_come_before_its_user_and_its_role(open_site, kafka):
    site = open_site().follow(kafka)
    kafka.put("party_role", party_id=4, role_id=3)
    kafka.put("party_role", member_role_id=3, role_id=1)
    site.sync()
    site.gateway.kill()
    site = open_site()
    kafka.put("party", id=4, name="di")
    becomes(lambda: "di" in site.names(), True)
    assert site.allowed() == {"ana", "bo"}
    kafka.put("role", id=3, name="intern")
    becomes(site.allowed, {"ana", "bo", "di"})


def test_a_newcomer_may_arrive_before_the_news_that_their_namesake_left(site, kafka):
    site.follow(kafka)("GRANT USE ON RESOURCE vpn TO cy")
    kafka.put("party", id=9, name="cy", region="east")
    site.sync()
    kafka.put("party", id=3, name="cy", valid=False)
    site.sync()
    assert site.allowed() == {"ana", "bo"}
    assert site.session("cy")("SELECT user_attr('region')") == [("east",)]


def test_every_compression_on_every_partition_is_read(site, kafka):
    site.follow(kafka)
    codecs = ["gzip", "snappy", "lz4", "zstd"]
    for partition, codec in enumerate(codecs):
        rows = [kafka.row(id=f"{codec}{n}", name=f"{codec}{n}", region="north " * 20) for n in range(50)]
        kafka.send("party", *((row["id"], row) for row in rows), partition=partition, compression=codec)
    becomes(lambda: {f"{codec}{n}" for codec in codecs for n in range(50)} - site.names(), set())


def test_a_message_that_cannot_be_read_is_reported_and_passed_over(site, kafka):
    site.follow(kafka)
    broken = [b"secret-text", b"\xff\0", b"[]", b"[" * 5000, {"id": 1}, {"name": "x", "valid": True}, {"op": "t"}]
    hire = (None, kafka.row(id=4, name="di"))
    kafka.send("party", *((None, value) for value in broken), (None, None), hire, partition=0)
    kafka.put("party_role", party_id=4, role_id=1)
    becomes(site.allowed, {"ana", "bo", "di"})
    becomes(lambda: bool(site.source()["problem"]), True)
    assert "secret-text" not in site.source()["problem"] + site.gateway.log


def test_the_topics_can_have_other_names(site, kafka):
    kafka.put("hr.people", id=1, name="di")
    kafka.put("hr.groups", id=1, name="staff")
    kafka.put("hr.members", party_id=1, role_id=1)
    site.add(kafka, parties="hr.people", roles="hr.groups", links="hr.members")
    site.sync()
    site("GRANT USE ON RESOURCE vpn TO staff")
    assert site.allowed() == {"di"}


def test_no_change_is_lost_to_kills_in_mid_stream_whatever_the_order(open_site, kafka):
    site, chance = open_site().follow(kafka), random.Random(1)
    numbers = range(10, 610)
    kafka.send("party", *((None, kafka.row(id=n, name=f"u{n}")) for n in numbers))
    rows = [kafka.row(party_id=chance.choice(numbers), role_id=1, valid=chance.random() < 0.6) for _ in range(1200)]
    last = {f"u{row['party_id']}": row["valid"] for row in rows}
    rows += chance.sample(rows, 300)
    chance.shuffle(rows)
    for number, start in enumerate(range(0, len(rows), 25)):
        kafka.send("party_role", *((None, row) for row in rows[start : start + 25]), partition=number % 4)
        if number % 12 == 6:
            site.gateway.kill()
        elif number % 12 == 8:
            site = open_site()
    expected = {"ana", "bo"} | {name for name, is_valid in last.items() if is_valid}
    becomes(lambda: {row[0] for row in site("SHOW ACCESS TO RESOURCE vpn")} ^ expected, set())


def test_two_gateways_share_the_offsets(open_site, kafka):
    sites = [open_site().follow(kafka), open_site()]
    for _ in range(3):
        kafka.send("party_role", ({"party_id": 3, "role_id": 1}, None))
        kafka.put("party_role", party_id=3, role_id=1)
        becomes(lambda: [site.allowed() for site in sites], [{"ana", "bo", "cy"}] * 2)
        kafka.send("party_role", ({"party_id": 3, "role_id": 1}, None))
        becomes(lambda: [site.allowed() for site in sites], [{"ana", "bo"}] * 2)


def test_messages_that_were_deleted_unread_fail_the_source_until_it_is_added_again(open_site, kafka):
    site = open_site().follow(kafka)
    kafka.send("role", (None, kafka.row(id=4, name="pilot")), partition=0)
    kafka.put("party_role", party_id=3, role_id=4)
    site.sync()
    site("GRANT USE ON RESOURCE vpn TO pilot")
    site.gateway.kill()
    # The mock keeps 5 MiB of a partition.
    for _ in range(14):
        kafka.send("role", (None, kafka.row(id=3, name="intern", filler="x" * 500_000)), partition=0)
    assert "add" in site.cr.fails("sync")
    site = open_site()
    becomes(site.failing, 1)
    assert site.allowed() == {"ana", "bo", "cy"}
    for row in STAFF["role"]:
        kafka.put("role", **row)
    site.add(kafka)
    becomes(lambda: "intern" in site.names("ROLES"), True)
    becomes(site.failing, 0)
    assert site.allowed() == {"ana", "bo"}


def test_a_quiet_topic_is_not_stale_but_a_lost_broker_is(site):
    with Broker() as kafka:
        site.follow(kafka, max_staleness="2s")
        time.sleep(2.5)
        assert site.allowed() == {"ana", "bo"}
    becomes(site.failing, 1)
    becomes(site.allowed, set())
    assert site.names() >= {"ana", "bo", "cy"}


def test_adding_the_source_again_ends_where_it_was(site, kafka):
    kafka.send("party", ({"id": 1}, None))
    kafka.put("party", id=1, name="ana")
    kafka.send("party_role", ({"party_id": 2, "role_id": 2}, None))
    kafka.put("party_role", party_id=2, role_id=2)
    site.follow(kafka).sync()
    site.add(kafka, max_staleness="1h")
    site.sync()
    assert site.allowed() == {"ana", "bo"}


def test_a_link_that_has_its_id_only_in_its_key_is_deleted_by_it(site, kafka):
    site.follow(kafka)
    kafka.send("party_role", (7, kafka.row(party_id=3, role_id=1)))
    becomes(site.allowed, {"ana", "bo", "cy"})
    kafka.send("party_role", (7, None))
    site.sync()
    assert site.allowed() == {"ana", "bo"}
