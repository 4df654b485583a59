"""Bearer tokens from an OIDC provider on loopback."""

import base64
import contextlib
import hmac
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from clients import PASSWORD, Flight, Refused, bearer, ok, post, problem
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from directories import Broker, becomes

pytest_plugins = ["directories"]

RSA, OTHER_RSA = (rsa.generate_private_key(65537, 2048) for _ in range(2))
KEYS = {
    "RS256": RSA,
    "RS512": RSA,
    "PS256": RSA,
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "ES384": ec.generate_private_key(ec.SECP384R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
WHO = {"sql": "SELECT current_user AS name, user_attr('region') AS region"}


class Provider(contextlib.AbstractContextManager):
    """`keys` maps each key's id to its algorithm and its private key."""

    def __init__(self):
        self.keys = {name: (name, key) for name, key in KEYS.items()}
        self.is_up, self.discovers, self.fetches, self._clock = True, True, 0, itertools.count(int(time.time()) - 1000)
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                document = provider._document(self.path)
                self.send_response(200 if document else 503)
                self.end_headers()
                self.wfile.write(json.dumps(document).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.issuer = f"http://127.0.0.1:{self._server.server_port}/realm"
        self.settings = {"kind": "oidc", "issuer": self.issuer, "audience": "cloakroom", "attributes": ["region"]}
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def _document(self, path):
        if self.is_up and self.discovers and path == "/realm/.well-known/openid-configuration":
            return {"issuer": self.issuer, "jwks_uri": f"{self.issuer}/keys"}
        if self.is_up and path == "/realm/keys":
            self.fetches += 1
            unusable = [{"kty": "novel", "kid": "novel"}, {"kty": "oct", "kid": "shared", "k": "a" * 44}]
            return {"keys": unusable + [public_key(name, *key) for name, key in self.keys.items()]}

    def claims(self, **claims):
        """Newer than those of every token before."""
        usual = {"iss": self.issuer, "aud": "cloakroom", "sub": "Ana", "groups": ["Analyst"], "region": "north"}
        usual |= {"iat": next(self._clock), "exp": int(time.time()) + 600}
        return {name: value for name, value in (usual | claims).items() if value is not None}

    def token(self, kid="RS256", key=None, **claims):
        algorithm, key = key or self.keys[kid]
        return jwt.encode(self.claims(**claims), key, algorithm, {"kid": kid})

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def public_key(name, algorithm, key):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": name, "alg": algorithm}


@pytest.fixture
def provider(site):
    with Provider() as provider:
        site.add(provider, "login")
        yield provider


def ask(site, token):
    return post(site.gateway, bearer(token), "/v1/sql", WHO)


def who(site, token):
    [row] = ok(ask(site, token))["rows"]
    return row["name"], row["region"]


class FlightWithToken(Flight):
    def __init__(self, site, token):
        super().__init__(site.gateway, bearer(token))


def test_each_algorithm_logs_in_over_http_and_flight(site, provider):
    for kid in KEYS:
        assert who(site, provider.token(kid, sub=kid)) == (kid.lower(), "north")
    assert who(site, provider.token(aud=["other", "cloakroom"]))[0] == "ana"
    with FlightWithToken(site, provider.token(sub="bo")) as bo:
        assert bo.rows(WHO["sql"]) == [("bo", "north")]
    with pytest.raises(Refused), FlightWithToken(site, provider.token(aud="other")) as stranger:
        stranger.rows("SELECT 1")
    assert site.cr.remote(site.gateway.url, api_key=provider.token()).rows("SELECT current_user") == [("ana",)]
    assert provider.fetches <= 2


def test_a_token_that_is_wrong_in_any_way_is_refused_and_makes_nobody(site, provider):
    def encoded(part):
        return base64.urlsafe_b64encode(part if isinstance(part, bytes) else json.dumps(part).encode()).rstrip(b"=")

    def forged(algorithm, kid="RS256", secret=None):
        body = encoded({"alg": algorithm, "kid": kid}) + b"." + encoded(provider.claims())
        return (body + b"." + encoded(hmac.digest(secret, body, "sha256") if secret else b"")).decode()

    now, genuine = int(time.time()), provider.token().split(".")
    public = RSA.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    wrong = {
        "issuer": provider.token(iss=provider.issuer + "2"),
        "no issuer": provider.token(iss=None),
        "audience": provider.token(aud="cloakroom2"),
        "audiences": provider.token(aud=["other"]),
        "no audience": provider.token(aud=None),
        "expired": provider.token(exp=now - 120),
        "no expiry": provider.token(exp=None),
        "not yet": provider.token(nbf=now + 300),
        "no user": provider.token(sub=None),
        "empty user": provider.token(sub=""),
        "another key": provider.token(key=("RS256", OTHER_RSA)),
        "another key's id": provider.token("ES256", ("RS256", RSA)),
        "changed": ".".join([genuine[0], encoded(provider.claims(sub="bo")).decode(), genuine[2]]),
        "cut": ".".join([*genuine[:2], ""]),
        "none": forged("none"),
        "HS256 under the public key": forged("HS256", secret=public),
        "HS256 under a listed secret": forged("HS256", "shared", base64.urlsafe_b64decode("a" * 44)),
        "nonsense": "a.b.c",
    }
    before = site.names() | site.names("ROLES")
    assert {kind: ask(site, token).status_code for kind, token in wrong.items()} == dict.fromkeys(wrong, 401)
    assert site.names() | site.names("ROLES") == before


def test_a_newer_token_updates_roles_and_attributes_and_an_older_one_cannot_bring_them_back(site, provider):
    older = provider.token()
    assert who(site, older) == ("ana", "north")
    site("GRANT USE ON RESOURCE vpn TO analyst")
    assert who(site, provider.token(sub="bo", groups="analyst", region=None)) == ("bo", None)
    assert site.allowed() == {"ana", "bo"}
    assert who(site, provider.token(groups=None, region="south")) == ("ana", "south")
    assert who(site, older) == ("ana", "south")
    assert site.allowed() == {"bo"}
    assert older.rpartition(".")[2].encode() not in site.cr.stored_bytes() + site.gateway.log.encode()


def test_a_token_holds_until_its_user_is_disabled_or_its_source_removed(site, provider):
    token = provider.token()
    with FlightWithToken(site, token) as ana:
        assert ana.rows("SELECT 1") == [(1,)]
        site("ALTER USER ana DISABLE")
        for each in [token, provider.token()]:
            problem(ask(site, each), 401)
        with pytest.raises(Refused):
            ana.rows("SELECT 1")
    site("ALTER USER ana ENABLE")
    assert who(site, token)[0] == "ana"
    site.cr("sync", "remove", "login")
    problem(ask(site, token), 401)


def test_a_token_cannot_be_traded_for_one_that_outlives_it(site, provider):
    answer = post(site.gateway, bearer(provider.token(exp=int(time.time()) + 100)), "/v1/login")
    assert answer.is_client_error or ok(answer)["expires_in"] <= 160


def test_rotated_keys_are_fetched_and_withdrawn_ones_forgotten(site, provider):
    old = provider.token()
    assert who(site, old)[0] == "ana"
    provider.keys = {"next": ("RS256", OTHER_RSA)}
    new = provider.token("next")
    becomes(lambda: time.sleep(0.3) or ask(site, new).status_code, 200)
    problem(ask(site, old), 401)


def test_unknown_key_ids_do_not_flood_the_provider(site, provider):
    assert who(site, provider.token())[0] == "ana"
    before, start = provider.fetches, time.monotonic()
    for number in range(20):
        assert ask(site, provider.token(f"unknown{number}", ("RS256", RSA))).is_client_error
    assert provider.fetches - before <= time.monotonic() - start + 1


def test_an_outage_leaves_the_known_keys_working(site, provider):
    assert who(site, provider.token())[0] == "ana"
    provider.is_up = False
    time.sleep(1.1)
    assert ask(site, provider.token("unknown", ("RS256", RSA))).is_error
    assert who(site, provider.token(sub="bo"))[0] == "bo"


def test_claims_and_the_place_of_the_keys_can_be_chosen(site, provider):
    provider.discovers = False
    site.add(
        provider, "login", jwks_url=f"{provider.issuer}/keys", user_claim="email", groups_claim="teams", prefix="o_"
    )
    assert who(site, provider.token(email="Ana@example.org", teams=["Ops"]))[0] == "o_ana@example.org"
    assert site.names("ROLES") == {"legal", "o_ops"}
    problem(ask(site, provider.token()), 401)


def test_a_token_takes_over_no_local_user_or_role_and_makes_no_administrator(site, provider):
    site(f"CREATE USER cy PASSWORD '{PASSWORD}'; GRANT USE ON RESOURCE vpn TO legal")
    for name in ["cy", "boss", "BOSS", "operator", "legal"]:
        problem(ask(site, provider.token(sub=name)), 401)
    token = provider.token(groups=["legal", "boss", "analyst"])
    assert who(site, token)[0] == "ana"
    assert site.allowed() == set()
    site("GRANT ADMIN TO analyst")
    problem(post(site.gateway, bearer(token), "/v1/sql", {"sql": "SHOW USERS"}), 403)
    problem(post(site.gateway, ("ana", ""), "/v1/login"), 401)

    site.add(provider, "login", may_adopt=True, may_administer=True)
    assert who(site, provider.token(sub="cy", groups=["legal"]))[0] == "cy"
    assert "cy" in site.allowed()
    assert ok(post(site.gateway, bearer(provider.token()), "/v1/sql", {"sql": "SHOW USERS"}))["rows"]


def test_a_second_provider_has_neither_the_firsts_users_nor_its_keys(site, provider):
    with Provider() as second:
        second.keys = {"RS256": ("RS256", OTHER_RSA)}
        site.add(second, "second")
        assert who(site, provider.token())[0] == "ana"
        assert who(site, second.token(sub="bo"))[0] == "bo"
        problem(ask(site, second.token()), 401)
        problem(ask(site, second.token(iss=provider.issuer)), 401)


def test_tokens_can_log_in_another_sources_users(site, provider):
    with Broker() as kafka:
        site.follow(kafka).add(provider, "login", users_from="hr")
        assert who(site, provider.token(sub="cy")) == ("cy", None)
        assert site.allowed() == {"ana", "bo"}
        for name in ["di", "boss"]:
            problem(ask(site, provider.token(sub=name)), 401)
        token = provider.token()
        assert who(site, token)[0] == "ana"
        kafka.put("party", id=1, name="ana", valid=False)
        site.sync()
        problem(ask(site, token), 401)
