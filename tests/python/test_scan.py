"""`scan` on public data and on made-up columns. The labels below are model-labelled."""

import random
import tomllib

import others
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# Columns that identify a person, or are the key of one.
IDENTIFIERS = {
    "synthea/patients.csv": "Id BIRTHDATE DEATHDATE SSN DRIVERS PASSPORT FIRST MIDDLE LAST MAIDEN BIRTHPLACE ADDRESS "
    "ZIP LAT LON",
    "synthea/allergies.csv": "PATIENT ENCOUNTER",
    "synthea/conditions.csv": "PATIENT ENCOUNTER",
    "synthea/payer_transitions.csv": "PATIENT MEMBERID OWNER_NAME",
    "synthea/payers.csv": "",
    "synthea/providers.csv": "Id NAME ADDRESS ZIP LAT LON",
    "chinook/customer.csv": "CustomerId FirstName LastName Address PostalCode Phone Fax Email",
    "chinook/employee.csv": "LastName FirstName BirthDate Address PostalCode Phone Fax Email",
    "chinook/invoice.csv": "CustomerId BillingAddress BillingPostalCode",
}
# These have the form of identifiers, but belong to organisations.
FALSE_ALARMS = {
    "synthea/payer_transitions.csv": "PAYER SECONDARY_PAYER",
    "synthea/payers.csv": "Id NAME ADDRESS ZIP PHONE",
    "synthea/providers.csv": "ORGANIZATION",
}
# Row numbers of employees, which no name ties together. They are missed, and count against recall.
MISSED = {"chinook/customer.csv": "SupportRepId", "chinook/employee.csv": "EmployeeId ReportsTo"}
# What values alone must show, when the headers are c1, c2, ...
BY_VALUES = {
    "synthea/patients.csv": "Id SSN DRIVERS PASSPORT ADDRESS LAT LON",
    "synthea/providers.csv": "Id ADDRESS LAT LON",
    "chinook/customer.csv": "FirstName Address Phone Fax Email",
    "chinook/employee.csv": "FirstName Address PostalCode Phone Fax Email",
    "chinook/invoice.csv": "BillingAddress",
}


def scan(cr, *inputs):
    return tomllib.loads(cr("scan", *inputs).stdout.decode())


def labelled(labels, name):
    return set(labels.get(name, "").split())


def test_every_identifier_is_found_and_no_value_is_printed(cr, corpus):
    printed = cr("scan", corpus / "csv").stdout.decode()
    rules = tomllib.loads(printed)
    for name in IDENTIFIERS:
        assert set(rules[name.split("/")[1]]) == labelled(IDENTIFIERS, name) | labelled(FALSE_ALARMS, name)
        assert not labelled(MISSED, name) & set(rules[name.split("/")[1]]), "update the figures in the manual"
        rows = others.read_csv(corpus / "csv" / name)[:50]
        assert not [
            row[c] for row in rows for c in labelled(IDENTIFIERS, name) if len(row[c] or "") > 4 and row[c] in printed
        ]
    assert rules["customer.csv"]["CustomerId"] == rules["invoice.csv"]["CustomerId"] == "customerid:integer"
    assert not cr.home.exists()


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_values_alone_show_what_they_can(cr, corpus, name):
    header, body = (corpus / "csv" / name).read_text(encoding="utf-8").split("\n", 1)
    names = {f"c{number}": column for number, column in enumerate(header.strip().split(","), 1)}
    found = {names[column] for column in scan(cr, cr.write("a.csv", ",".join(names) + "\n" + body))["a.csv"]}
    assert labelled(BY_VALUES, name) <= found <= labelled(IDENTIFIERS, name) | labelled(FALSE_ALARMS, name)


def card(chance, start, length):
    body = start + "".join(chance.choices("0123456789", k=length - len(start) - 1))
    total = sum(sum(divmod(int(digit) * (2 - at % 2), 10)) for at, digit in enumerate(reversed(body)))
    return body + str(-total % 10)


def test_kinds_are_found_by_value_and_look_alikes_are_left_alone(cr):
    chance, rows = random.Random(1), range(300)
    cards = {
        f"c{n}": [card(chance, start, n) for _ in rows] for start, n in [("4", 13), ("37", 15), ("2221", 16), ("6", 19)]
    }
    expected = dict.fromkeys([*cards, "c20", "c21", "c22"], "card") | {
        "c1": "iban",
        "c2": "siv",
        "c3": "siv",
        "c4": "gcm",
    }
    columns = cards | {
        "c20": [" ".join(number[at : at + 4] for at in range(0, 16, 4)) for number in cards["c16"]],
        "c21": [f"{number[:4]}-{number[4:10]}-{number[10:]}" for number in cards["c15"]],
        "c22": [int(number) for number in cards["c16"]],
        "c1": ["DE89 3704 0044 0532 0130 00", "GB82WEST12345698765432"] * 150,
        "c2": [f"192.0.2.{n % 256}" for n in rows],
        "c3": [f"2001:db8::{n:x}" for n in rows],
        "c4": ["nothing to report"] * 299 + ["called about 123-45-6789 today"],
        "c5": [1_700_000_000_000 + chance.randrange(10**10) for _ in rows],
        "c6": [str(2_000_000_000_000 + chance.randrange(10**10)) for _ in rows],
        "product_name": ["Blue Kettle"] * 300,
        "card_type": ["visa"] * 300,
        "phone_calls": [n % 9 for n in rows],
    }
    pq.write_table(pa.table(columns), cr.folder / "a.parquet")
    assert scan(cr, "a.parquet")["a.parquet"] == expected


def test_the_sample_is_spread_over_the_file(cr):
    emails = [None] * 95_000 + [f"p{n}@example.org" for n in range(5000)]
    for rows_in_group in [1000, 100_000]:
        pq.write_table(
            pa.table({"c1": [{"c2": [email]} for email in emails]}),
            cr.folder / "a.parquet",
            row_group_size=rows_in_group,
        )
        assert scan(cr, "a.parquet")["a.parquet"] == {"c1.c2": "email"}


def test_saved_rules_are_the_exact_list_and_their_keys_join(cr, corpus):
    folder = corpus / "csv/chinook"
    saved = cr("scan", folder).stdout.decode()
    cr.write("rules.toml", "".join(line for line in saved.splitlines(keepends=True) if not line.startswith('"Fax"')))
    for table in ["customer", "invoice"]:
        cr("protect", folder / f"{table}.csv", "--table", table, "--rules", "rules.toml")
    assert cr.rows("SELECT count(*) FROM customer JOIN invoice USING (CustomerId)") == [(412,)]
    elements = {row[0]: row[2] for row in cr.rows("DESCRIBE customer")}
    assert (elements["CustomerId"], elements["Phone"], elements["Fax"]) == ("customerid", "phone", None)

    wider = (folder / "invoice.csv").read_text(encoding="utf-8").replace("\n", ",extra\n")
    assert '"extra" is newer' in cr.fails(
        "protect", cr.write("invoice.csv", wider), "--table", "t", "--rules", "rules.toml"
    )


def test_protect_scans_by_default_and_can_be_overruled(cr):
    source = cr.write("a.csv", "ssn,email,phone,later\n123-45-6789,a@example.org,555-867-5309,\n")
    listed = cr("protect", source, "--table", "t", "--column", "email=clear", "--column", "phone=drop").stderr
    assert "national id" in listed
    [(ssn, email, _)] = cr.rows("SELECT * FROM t")
    assert (ssn != "123-45-6789", email) == (True, "a@example.org")
    cr.write("a.csv", source.read_text().replace(",\n", ",b@example.org\n"))
    assert "now looks sensitive" in cr.fails("protect", source, "--table", "t", "--append")


def test_a_protected_file_is_refused_and_other_files_in_a_folder_are_named(cr):
    cr("protect", cr.write("mixed/a.csv", "ssn\n123-45-6789\n"), "--out", "mixed/safe.parquet")
    assert "already protected" in cr.fails("scan", "mixed/safe.parquet")
    done = cr("scan", "mixed")
    assert "not scanned: mixed/safe.parquet" in done.stderr
    assert tomllib.loads(done.stdout.decode())["a.csv"] == {"ssn": "ssn"}


def test_one_value_in_a_sparse_column_is_found_whenever_it_comes(cr):
    for number in range(20):
        cr.write(f"lake/{number:02}.csv", f"id,alt\n{number},\n")
    cr.write("rules.toml", cr("scan", "lake").stdout)
    cr("attach", "attached", "lake")
    cr("protect", "lake", "--table", "stored", "--rules", "rules.toml")
    late = cr.write("lake/04.csv", "id,alt\n4,123-45-6789\n")
    assert scan(cr, "lake")["lake"] == {"alt": "ssn"}
    assert "now looks sensitive" in cr.fails("sql", "SELECT * FROM attached")
    assert "now looks sensitive" in cr.fails("protect", late, "--table", "stored", "--append")
    assert "now looks sensitive" in cr.fails("protect", "lake", "--out", "a.orc", "--rules", "rules.toml")
