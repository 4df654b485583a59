"""Jobs wait their turn in queues, and can be seen, reordered and killed."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from clients import (
    ARROW,
    ENDLESS_ROWS,
    ENDLESS_WORK,
    PASSWORD,
    Flight,
    Postgres,
    Refused,
    as_rows,
    eventually,
    flight,
    ok,
    post,
    post_arrow,
    problem,
)
from directories import Broker, becomes
from homes import add_filler, key_states
from teams import PEOPLE, TOKENIZE, WRITE
from test_limits import is_idle, needs_proc, spill_files

pytest_plugins = ["directories"]

BATCH = "SUBMIT ON QUEUE batch"
IN_BATCH = {"Cloakroom-Queue": "batch"}
KILLED = "kill|cancel"


class Jobs:
    """Starts work in the background, at a gateway whose queue `batch` runs one job at a time."""

    def __init__(self, site, pool):
        self.site, self.pool, self.answers = site, pool, {}
        site("CREATE QUEUE batch WITH (concurrency = 1)")

    def listed(self, session=None):
        return {int(row["job"]): row for row in ok((session or self.site).post("SHOW JOBS"))["rows"]}

    def states(self):
        return {job: row["state"] for job, row in self.listed().items()}

    def running(self):
        return [job for job, state in self.states().items() if state == "running"]

    def watch(self, work, *arguments, **options):
        """The id of the job that the work makes."""
        before, answer = self.listed().keys(), self.pool.submit(work, *arguments, **options)
        becomes(lambda: answer.done() or bool(self.listed().keys() - before), True)
        assert not answer.done(), getattr(answer.result(), "text", answer.result())
        [job] = self.listed().keys() - before
        self.answers[job] = answer
        return job

    def start(self, session, queue="batch", sql=ENDLESS_WORK):
        return self.watch(session.client.post, "/v1/sql", json={"sql": sql}, headers={"Cloakroom-Queue": queue})

    def queue_of(self, work, *arguments, **options):
        """Where endless work goes."""
        job = self.watch(work, *arguments, **options)
        queue = self.listed()[job]["queue"]
        self.site(f"KILL JOB {job}")
        self.answers[job].exception(30)
        return queue

    def answer(self, job):
        return self.answers[job].result(30)

    def kill(self, job, by=None):
        (by or self.site)(f"KILL JOB {job}")
        answer = self.answer(job)
        assert answer.is_client_error, answer.text
        assert re.search(KILLED, answer.text)
        becomes(lambda: job in self.listed(), False)


@pytest.fixture
def open_jobs(open_site):
    with ThreadPoolExecutor(16) as pool, contextlib.ExitStack() as opened:

        def start(*options):
            site = open_site(*options)
            opened.callback(site.gateway.kill)
            return site, Jobs(site, pool)

        yield start


def with_password(site, *grants):
    user = site.user(*grants)
    site(f"ALTER USER {user.name} PASSWORD '{PASSWORD}'")
    return user


def queues(site, sql="SHOW QUEUES"):
    return {name: [cell and int(cell) for cell in rest] for name, *rest in site(sql)}


def test_queues_are_made_altered_and_dropped_and_outlast_a_restart(open_site):
    site = open_site()
    columns = ["queue", "weight", "concurrency", "memory", "running", "waiting"]
    assert ok(site.post("SHOW QUEUES"))["columns"] == columns
    assert queues(site) == {"default": [1, None, 100, 0, 0]}
    site("CREATE QUEUE batch WITH (weight = 64, concurrency = 4, memory = 50); CREATE QUEUE gone; DROP QUEUE gone")
    site("ALTER QUEUE batch SET (concurrency = NULL); ALTER QUEUE default SET (weight = 2, concurrency = 9)")
    for options in ["weight = 0", "weight = 65", "weight = -1", "weight = 1.5", "concurrency = 0", "memory = 0"]:
        assert site.refused(f"ALTER QUEUE batch SET ({options})")
    for sql, named in [
        ("CREATE QUEUE other WITH (memory = 101)", "memory"),
        ("CREATE QUEUE other WITH (wait = 1)", "weight"),
        ("CREATE QUEUE batch", "batch"),
        ("CREATE QUEUE default", "default"),
        ("DROP QUEUE default", "default"),
        *((sql, "gone") for sql in ["DROP QUEUE gone", "ALTER QUEUE gone SET (weight = 2)", "SHOW QUEUE gone"]),
        *((sql, "gone") for sql in ["SHOW JOBS IN gone", "GRANT SUBMIT ON QUEUE gone TO legal"]),
    ]:
        assert named in site.refused(sql), sql
    site.gateway.kill()
    site = open_site()
    assert queues(site) == {"batch": [64, None, 50, 0, 0], "default": [2, 9, 100, 0, 0]}
    assert list(queues(site, "SHOW QUEUE batch")) == ["batch"]


def test_submitting_takes_a_grant_and_a_denial_closes_even_the_default_queue(open_jobs):
    site, _ = open_jobs()
    ana, lead = with_password(site, "legal", "SELECT ON people"), site.user("ADMINISTER ON QUEUE batch")
    ana.denied("SET queue = 'batch'; SELECT 1")
    problem(ana.client.post("/v1/sql", json={"sql": "SELECT 1"}, headers=IN_BATCH), 403)
    assert ana.client.post("/v1/sql", json={"sql": "SELECT 1"}, headers={"Cloakroom-Queue": "none"}).is_client_error
    site(f"GRANT {BATCH} TO legal; DENY SUBMIT ON QUEUE default TO legal")
    assert "default" in ana.denied("SELECT 1")
    assert ana("SHOW TABLES")[0][0] == "people"
    with Postgres(site.gateway, ana.name) as connection:
        connection.rows("SET queue = 'batch'")
        assert connection.rows("SELECT 1") == [(1,)]
        site(f"REVOKE {BATCH} FROM legal")
        with pytest.raises(Refused, match="batch"):
            connection.rows("SELECT 1")
    for sql in ["CREATE QUEUE mine", "ALTER QUEUE batch SET (weight = 64)", "DROP QUEUE batch"]:
        lead.denied(sql)
    ana.denied(f"GRANT {BATCH} TO legal")
    site(f"GRANT {BATCH} TO legal; DROP QUEUE batch; CREATE QUEUE batch")
    ana.denied("SET queue = 'batch'; SELECT 1")


def test_each_way_to_choose_a_queue(open_jobs):
    site, jobs = open_jobs()
    site("CREATE QUEUE own")
    ana = with_password(site, BATCH, "SUBMIT ON QUEUE own")
    assert jobs.queue_of(ana.post, f"SET queue = 'batch'; {ENDLESS_WORK}") == "batch"
    assert jobs.queue_of(ana.post, ENDLESS_WORK) == "default"
    site(f"ALTER USER {ana.name} SET queue = 'own'")
    assert jobs.queue_of(ana.post, ENDLESS_WORK) == "own"
    for sql, expected in [(ENDLESS_WORK, "batch"), (f"SET queue = 'default'; {ENDLESS_WORK}", "default")]:
        assert jobs.queue_of(ana.client.post, "/v1/sql", json={"sql": sql}, headers=IN_BATCH) == expected

    with Postgres(site.gateway, ana.name) as connection:
        connection.rows("SET queue = 'batch'")
        assert [jobs.queue_of(connection.rows, ENDLESS_WORK) for _ in range(2)] == ["batch"] * 2
        assert jobs.queue_of(connection.rows, f"{ENDLESS_WORK} WHERE value > $1", 0) == "batch"
        connection.rows("SET queue = DEFAULT")
        assert jobs.queue_of(connection.rows, ENDLESS_WORK) == "own"

    header = {"adbc.flight.sql.rpc.call_header.cloakroom-queue": "batch"}
    with flight(site.gateway, ana.name, **header) as connection, connection.cursor() as cursor:
        assert jobs.queue_of(lambda: cursor.execute(ENDLESS_WORK).fetchall()) == "batch"

    by_option, by_variable = (site.cr.remote(site.gateway.url, api_key=ana.key, queue=q) for q in [None, "batch"])
    assert jobs.queue_of(by_option.attempt, "sql", "--queue", "batch", ENDLESS_WORK) == "batch"
    assert jobs.queue_of(by_variable.attempt, "sql", ENDLESS_WORK) == "batch"
    assert jobs.queue_of(by_option.attempt, "sql", f"SET queue = 'batch'; {ENDLESS_WORK}") == "batch"


def test_a_directory_can_set_a_users_queue(open_jobs):
    site, jobs = open_jobs()
    with Broker() as kafka:
        kafka.put("party", id=1, name="ana", queue="batch")
        site.follow(kafka, attributes=["queue"]).sync()
        ana = site.session("ana")
        ana.denied("SELECT 1")
        site(f"GRANT {BATCH} TO analyst")
        assert jobs.queue_of(ana.post, ENDLESS_WORK) == "batch"


def test_tickets_and_loads_stay_in_their_queue(open_jobs):
    site, jobs = open_jobs()
    ana = site.user(BATCH, WRITE, *TOKENIZE)
    [ticket] = ok(ana.client.post("/v1/plan", json={"sql": "SELECT min(id) FROM people"}, headers=IN_BATCH))["tickets"]
    load = ok(ana.client.post("/v1/loads", json={"table": "people", "mode": "append"}, headers=IN_BATCH))["load"]
    rows = pa.table({"id": [5], "ssn": ["900-55-5555"], "name": ["Di"], "region": ["east"], "y": [5]})
    blocker, elsewhere = jobs.start(ana), {"Cloakroom-Queue": "default", "Accept": ARROW}
    read = jobs.watch(post, site.gateway, elsewhere, "/v1/read", {"ticket": ticket})
    part = jobs.watch(post_arrow, site.gateway, {"Cloakroom-Load": load}, "/v1/loads/parts", rows)
    assert [(row["queue"], row["user"], row["state"]) for row in jobs.listed().values()] == [
        ("batch", ana.name, state) for state in ["running", "waiting", "waiting"]
    ]
    jobs.kill(blocker)
    assert as_rows(ok(jobs.answer(read))) == [(1,)]
    assert ok(jobs.answer(part))["rows"] == 1
    site(f"REVOKE {BATCH} FROM {ana.name}")
    problem(post(site.gateway, None, "/v1/read", {"ticket": ticket}), 403)


def test_the_endpoints_of_one_flight_scan_do_not_wait_for_each_other(open_jobs):
    site, _ = open_jobs("--stall-timeout", "5s")
    ana = with_password(site, "CREATE")
    site("ALTER QUEUE default SET (concurrency = 1)")
    ana("CREATE TABLE wide (id BIGINT, filler TEXT)")
    for _ in range(4):
        ana("INSERT INTO wide SELECT value, repeat('x', 200) FROM range(150000)")
    site(f"CREATE USER bo PASSWORD '{PASSWORD}'; GRANT SELECT ON wide TO bo WHERE id >= 0")
    with Flight(site.gateway, "bo") as bo:
        assert sum(map(len, bo.pieces("SELECT * FROM wide"))) == 600_000


def test_jobs_start_by_priority_and_then_by_their_wait(open_jobs):
    site, jobs = open_jobs()
    ana = site.user(BATCH)
    first, low, early, late, high = (jobs.start(ana) for _ in range(5))
    assert queues(site)["batch"][-2:] == [1, 4]
    site(f"ALTER JOB {high} PRIORITY 100")
    ana(f"ALTER JOB {low} PRIORITY -100")
    assert [int(row["priority"]) for row in jobs.listed().values()] == [0, -100, 0, 0, 100]
    for priority in [101, -101]:
        assert "100" in site.refused(f"ALTER JOB {late} PRIORITY {priority}")
    for job in [first, high, early, late, low]:
        becomes(jobs.running, [job])
        jobs.kill(job)
    assert queues(site)["batch"][-2:] == [0, 0]


def test_a_full_queue_holds_up_neither_another_queue_nor_administration(open_jobs):
    site, jobs = open_jobs("--slots", 2)
    site("CREATE QUEUE production WITH (weight = 3)")
    ana = site.user("SUBMIT ON QUEUE production")
    flood = [jobs.start(ana, "default") for _ in range(3)]
    assert list(jobs.states().values()) == ["running", "running", "waiting"]
    assert ana("SET queue = 'production'; SELECT 1") == [(1,)]
    assert ana("SHOW TABLES") == []
    jobs.kill(flood[0])
    becomes(jobs.running, flood[1:])


def test_a_limit_changes_with_no_restart(open_jobs):
    site, jobs = open_jobs()
    ana = site.user(BATCH)
    first, second = jobs.start(ana), jobs.start(ana)
    site("ALTER QUEUE batch SET (concurrency = 2)")
    third = jobs.start(ana)
    becomes(jobs.running, [first, second])
    site.cr("sql", "ALTER QUEUE batch SET (concurrency = 1)")
    fourth = jobs.start(ana, sql="SELECT 4 AS n")
    jobs.kill(first)
    assert jobs.states() == {second: "running", third: "waiting", fourth: "waiting"}
    jobs.kill(third)
    jobs.kill(second)
    assert ok(jobs.answer(fourth))["rows"] == [{"n": 4}]


def test_dropping_a_queue_strands_none_of_its_jobs(open_jobs):
    site, jobs = open_jobs()
    ana = site.user(BATCH)
    running, waiting = jobs.start(ana), jobs.start(ana, sql="SELECT 1")
    site("DROP QUEUE batch")
    jobs.kill(running)
    assert jobs.answer(waiting).status_code < 500
    assert "batch" in ana.refused("SET queue = 'batch'; SELECT 1")


@pytest.mark.parametrize("change", ["REVOKE SELECT ON people FROM ana", "ALTER USER ana DISABLE"])
def test_a_job_that_waited_has_the_rights_of_when_it_starts(open_jobs, change):
    site, jobs = open_jobs()
    blocker = jobs.start(site.user(BATCH))
    waiting = jobs.start(site.user(BATCH, "SELECT ON people", name="ana"), sql="SELECT id FROM people")
    site(change)
    jobs.kill(blocker)
    assert jobs.answer(waiting).is_client_error


def test_the_wait_counts_against_the_time_limit(open_jobs):
    site, jobs = open_jobs()
    ana = with_password(site, BATCH)
    blocker = jobs.start(ana)
    with Postgres(site.gateway, ana.name) as connection:
        connection.rows("SET queue = 'batch'")
        connection.rows("SET statement_timeout = 200")
        with pytest.raises(Refused, match="time"):
            connection.rows("SELECT 1")
    becomes(jobs.states, {blocker: "running"})


def test_a_waiting_job_leaves_with_its_client_or_its_cancel_request(open_jobs):
    site, jobs = open_jobs()
    ana = with_password(site, BATCH)
    blocker = jobs.start(ana)
    with Postgres(site.gateway, ana.name) as client:
        client.rows("SET queue = 'batch'")
        job = jobs.watch(client.rows, "SELECT 1")
        client.connection.cancel_safe()
        with pytest.raises(Refused, match="cancel"):
            jobs.answer(job)
        client.connection.pgconn.send_query(b"SELECT 1")
        becomes(lambda: list(jobs.states().values()), ["running", "waiting"])
    becomes(jobs.states, {blocker: "running"})


def test_who_sees_and_controls_which_jobs(open_jobs):
    site, jobs = open_jobs()
    ana, bo, lead = site.user(BATCH), site.user(BATCH), site.user("ADMINISTER ON QUEUE batch")
    of_ana, of_bo = jobs.start(ana, sql=f"{ENDLESS_WORK} WHERE 'north-secret' <> ''"), jobs.start(bo)
    outside = jobs.start(bo, "default")
    assert [set(jobs.listed(user)) for user in [ana, bo, lead]] == [{of_ana}, {of_bo, outside}, {of_ana, of_bo}]
    assert [int(row[0]) for row in site("SHOW JOBS IN default")] == [outside]
    shown = jobs.listed()[of_ana]
    assert list(shown) == ["job", "queue", "user", "state", "priority", "seconds", "statement"]
    assert shown["statement"].startswith("SELECT sum(")
    assert not re.search("secret|1000", shown["statement"])

    for user, job in [(ana, of_bo), (lead, outside)]:
        for sql in ["KILL JOB {}", "ALTER JOB {} PRIORITY -1"]:
            assert user.refused(sql.format(job)).replace(str(job), "99") == user.refused(sql.format(99))
    bo.denied(f"ALTER JOB {of_bo} PRIORITY 1")
    lead(f"ALTER JOB {of_bo} PRIORITY 5")
    assert len(jobs.listed()) == 3
    jobs.kill(of_bo, lead)
    jobs.kill(of_ana, ana)
    jobs.kill(outside)
    assert str(outside) in site.refused(f"KILL JOB {outside}")
    cancelled = "SELECT count(*) FROM audit_log WHERE outcome = 'cancelled'"
    becomes(lambda: site.cr.rows(cancelled), [(3,)])


@needs_proc
def test_a_killed_query_stops_and_its_connection_goes_on(open_jobs, connect):
    site, jobs = open_jobs()
    ana = connect(site.gateway, with_password(site).name)
    job = jobs.watch(ana.rows, ENDLESS_WORK)
    site(f"KILL JOB {job}")
    with pytest.raises(Refused, match=KILLED):
        jobs.answer(job)
    assert eventually(lambda: is_idle(site.gateway))
    assert ana.rows("SELECT 1") == [(1,)]


def test_a_stalled_reader_takes_no_slot_and_can_be_killed(open_jobs, connect):
    site, jobs = open_jobs("--slots", 1)
    ana = with_password(site)
    with contextlib.closing(connect(site.gateway, ana.name).pieces(ENDLESS_ROWS)) as pieces:
        next(pieces)
        assert ana("SELECT 1") == [(1,)]
        [job] = jobs.listed()
        site(f"KILL JOB {job}")
        becomes(jobs.states, {})
        with pytest.raises(Refused):
            all(pieces)


def test_a_killed_write_is_undone_and_leaves_no_file(open_jobs):
    site, jobs = open_jobs()
    ana, before = site.user(BATCH, WRITE, "CREATE", *TOKENIZE), site.files()
    job = jobs.start(ana, sql="CREATE TABLE big AS SELECT value, repeat('x', 1000) AS filler FROM range(1000000000000)")
    eventually(lambda: site.files() - before)
    jobs.kill(job)
    job = jobs.start(ana, sql="INSERT INTO people (id, y) SELECT value + 9, 1 FROM range(1000000000000)")
    jobs.kill(job)
    becomes(site.files, before)
    assert "big" not in site.names("TABLES")
    assert site.cr.rows("SELECT * FROM people ORDER BY id", "clear") == PEOPLE
    assert ana("SET queue = 'batch'; UPDATE people SET y = 0") == 4


@needs_proc
def test_a_queue_spills_at_its_share_of_memory_and_a_kill_leaves_no_spill(open_jobs):
    site, jobs = open_jobs("--memory", "400MiB")
    site("ALTER QUEUE batch SET (memory = 2)")
    ana = site.user(BATCH)
    job = jobs.start(ana, sql="SELECT value, repeat('x', 50) FROM range(1000000000000) ORDER BY -value")
    eventually(lambda: spill_files(site.gateway))
    jobs.kill(job)
    becomes(lambda: spill_files(site.gateway), [])

    wide = "(SELECT value AS id, repeat(value::TEXT, 200) AS filler FROM range(30000))"
    join = f"SELECT count(a.filler || b.filler) FROM {wide} a JOIN {wide} b ON a.id = b.id"
    problem(ana.post(f"SET queue = 'batch'; {join}"), 413)
    assert ana(join) == [(30000,)]
    site("ALTER QUEUE batch SET (memory = 100)")
    assert ana(f"SET queue = 'batch'; {join}") == [(30000,)]


@pytest.mark.parametrize(("rotation", "key"), [("ROTATE ELEMENT ssn", "element/ssn"), ("ROTATE FILES", "files")])
def test_a_rotation_is_a_job_that_can_be_killed_and_run_again(open_jobs, rotation, key):
    site, jobs = open_jobs()
    ana, files = site.user(BATCH, "SELECT ON people"), site.files()
    tokens = ana("SELECT id, ssn FROM people")
    ana.denied(rotation)
    blocker, waiting = jobs.start(ana), jobs.start(site, sql=rotation)
    jobs.kill(waiting)
    assert site.files() == files
    again = jobs.start(site, sql=rotation)
    jobs.kill(blocker)
    ok(jobs.answer(again))
    assert [row[1] for row in site("SHOW KEYS") if row[0] == key] == ["1", "2"]
    assert site.files() - files
    assert (ana("SELECT id, ssn FROM people") == tokens) == (key == "files")
    assert site.cr.rows("SELECT * FROM people ORDER BY id", "clear") == PEOPLE


def test_a_rotation_that_is_killed_while_it_writes_switches_nothing(open_jobs):
    site, jobs = open_jobs()
    site.user("CREATE", *TOKENIZE)("CREATE TABLE crowd (id BIGINT, ssn TEXT PROTECTED WITH ssn, filler TEXT)")
    add_filler(site.cr, "crowd", 12)
    ana = site.user("SELECT ON people")
    tokens = ana("SELECT id, ssn FROM people")
    job = jobs.start(site, sql="ROTATE ELEMENT ssn")
    jobs.kill(job)
    assert ana("SELECT id, ssn FROM people") == tokens
    site("ROTATE ELEMENT ssn")
    assert ana("SELECT id, ssn FROM people") != tokens
    assert key_states(site.cr, "element/ssn") == {1: "old", 2: "current"}


def test_the_commands(open_jobs):
    site, jobs = open_jobs()
    ana, remote = site.user(BATCH), site.cr.remote(site.gateway.url, api_key=site.key)
    first, second = jobs.start(ana), jobs.start(ana)
    assert re.search(rb"batch(.|\n)*default", remote("queue", "list").stdout)
    assert b"default" not in remote("queue", "info", "batch").stdout
    assert re.search(rb"running(.|\n)*waiting.*SELECT", remote("queue", "info", "batch", "--jobs").stdout)
    remote("job", "priority", second, -5)
    assert int(jobs.listed()[second]["priority"]) == -5
    remote("job", "kill", first)
    becomes(jobs.states, {second: "running"})
    assert str(first) in remote.fails("job", "kill", first)
    assert remote.fails("queue", "info", "batch; DROP QUEUE batch")
    assert "batch" in queues(site)
    assert site.cr.rows("SHOW JOBS") == []
    assert site.cr.fails("job", "kill", second)
