"""Reads what Cloakroom stores, by docs/formats.md alone. Whatever is not authentic raises an exception."""

import base64
import contextlib
import hashlib
import hmac
import json
import sqlite3
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as pe
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


def derive(key, *purposes):
    for purpose in purposes:
        key = HKDF(SHA256(), 32, None, f"cloakroom/1/{purpose}".encode()).derive(key)
    return key


def unseal(key, context, sealed):
    return AESGCM(key).decrypt(sealed[:12], sealed[12:], context.encode() if isinstance(context, str) else context)


def mac(key, *parts):
    return hmac.digest(key, b"".join(parts), "sha256")


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def after(start, whole):
    assert whole.startswith(start)
    return whole[len(start) :]


def root_versions(path, passphrase=None):
    text, start = path.read_text(), "cloakroom-sealed-root-key-1:"
    if text.startswith(start):
        salt, sealed = map(bytes.fromhex, after(start, text).split(":"))
        key = Argon2id(salt=salt, length=32, iterations=3, lanes=1, memory_cost=65536).derive(passphrase.encode())
        text = unseal(key, start, sealed).decode()
    return [bytes.fromhex(after("cloakroom-root-key-1:", line)) for line in text.splitlines()]


def unwrap(versions, context, wrapped):
    for version in versions:
        with contextlib.suppress(InvalidTag):
            return unseal(derive(version, "root wrapping"), context, wrapped)
    raise InvalidTag


def schema_of(layout):
    message = base64.b64decode(layout["schema"])
    return pa.ipc.read_schema(pa.py_buffer(struct.pack("<ii", -1, len(message)) + message))


# Each kind of record, and the member that identifies it, if that is not its whole content.
IDENTITIES = {
    **dict.fromkeys(["element", "table", "principal", "outside_copy", "queue", "source"], "name"),
    **dict.fromkeys(["grant", "erased", "unfinished", "resource"]),
    **dict.fromkeys(["dropped", "api_key"], "id"),
    "node": "key",
}


class Home:
    """A home or a backup that nothing else has open. `roots` are the versions of the root key and the token key."""

    def __init__(self, folder, *roots):
        with contextlib.closing(sqlite3.connect(f"file:{folder}/catalog.db?immutable=1", uri=True)) as database:
            names = ["head", "records", "audit_head", "audit"]
            self.journal_rows = database.execute("SELECT seal_before, body FROM journal ORDER BY number").fetchall()
            self.rows = {name: database.execute(f"SELECT * FROM {name} ORDER BY 1").fetchall() for name in names}
        [(version, self.wrapped, self.seal)] = self.rows["head"]
        keyring, self.folder, self.keys = json.loads(self.wrapped), folder, {}
        assert (version, keyring["format"], keyring["has_token_key"]) == (1, 1, len(roots) == 2)
        self.id = keyring["id"]
        for name, versions in [("outer", roots[0]), ("inner", roots[-1])]:
            context, layer = f"cloakroom keyring/{self.id}/{keyring['revision']}/{name}", keyring[name]
            key = unwrap(versions, context, bytes.fromhex(layer["wrapped_key"]))
            self.keys |= json.loads(unseal(key, context, bytes.fromhex(layer["sealed"])))

    def key(self, name, version, *purposes):
        return derive(bytes.fromhex(self.keys[name][int(version) - 1]["key"]), *purposes)

    def subkey(self, purpose):
        return self.key("catalog", 1, "catalog", purpose)

    def records(self):
        """By kind."""
        records, digest = {}, 0
        for name, body in self.rows["records"]:
            [(kind, record)] = json.loads(unseal(self.subkey("records"), name, body)).items()
            if kind != "xacml":
                identity = record[IDENTITIES[kind]] if IDENTITIES[kind] else record
                assert name == mac(self.subkey("ids"), compact({kind: identity}))[:16].hex()
            records.setdefault(kind, []).append(record)
            digest ^= int.from_bytes(mac(self.subkey("digest"), body))
        assert self.seal == mac(self.subkey("head"), digest.to_bytes(32), self.wrapped)
        return records

    def journal(self):
        key = self.subkey("journal")
        return [json.loads(unseal(key, bytes.fromhex(seal), body)) for seal, body in self.journal_rows]

    def audit(self):
        lines, last, start = [], bytes(32), b"cloakroom audit 1"
        for first, count, at, body, link in self.rows["audit"]:
            place = start + struct.pack(">qqq", first, count, at)
            assert (first, link) == (len(lines) + 1, mac(self.subkey("audit links"), last, place, body))
            lines, last = lines + unseal(self.subkey("audit bodies"), place, body).splitlines(), link
        seal = mac(self.subkey("audit head"), start, struct.pack(">q", len(lines) + 1), last)
        assert self.rows["audit_head"] == [(len(lines) + 1, last, seal)]
        return list(map(json.loads, lines))

    def fingerprint(self, element, identity):
        return mac(self.key("subjects", 1, f"fingerprints/{element}"), identity)[:16]

    def data_key(self, master, wrapped):
        version = after(f"cloakroom/{self.id}/", master)
        return unseal(self.key("files", version, "data keys"), master, base64.b64decode(wrapped))

    def parquet(self, path):
        home = self

        class Keyring(pe.KmsClient):
            def unwrap_key(self, wrapped, master):
                return home.data_key(master, wrapped)

        properties = pe.CryptoFactory(lambda _: Keyring()).file_decryption_properties(pe.KmsConnectionConfig())
        return pq.ParquetFile(path, decryption_properties=properties)

    def envelope(self, file):
        """Its header and its content."""
        end = 12 + int.from_bytes(after(b"\x89CLOAKR\x01", file)[:4], "little")
        header, digest = json.loads(file[12:end]), hashlib.sha256(file[12:end]).hexdigest()
        material = json.loads(header["key"])
        cipher = AESGCM(derive(self.data_key(material["masterKeyID"], material["wrappedDEK"]), f"envelope {digest}"))
        chunks = [file[at : at + 65552] for at in range(end, len(file), 65552)]
        nonces = [bytes(7) + struct.pack(">I?", number, number + 1 == len(chunks)) for number in range(len(chunks))]
        return header, b"".join(cipher.decrypt(nonce, chunk, None) for nonce, chunk in zip(nonces, chunks, strict=True))

    def descriptor(self, text, file):
        version, seal, body = after(f"cloakroom/1/{self.id}/", text).split("/")
        key = self.key("files", version, "descriptors")
        descriptor = json.loads(unseal(derive(key, "body"), "cloakroom/1", base64.urlsafe_b64decode(body + "==")))
        if not descriptor["encrypted"]:
            before, _, rest = file.partition(seal.encode())
            digest, place = hashlib.sha256(before + rest).digest(), struct.pack(">Q", len(before))
            assert seal == mac(derive(key, "seal"), digest, place, body.encode()).hex()
        return descriptor

    def overrides(self, path):
        """For each run, its first row, its end, its roles, its expiry and when it was inserted."""
        sealed = after(b"CLOAKROW\x01", (self.folder / "tables" / path).read_bytes())
        clear = unseal(self.subkey("row overrides"), path, sealed)
        end = 8 + int.from_bytes(clear[:8], "little")
        acls = [None, *json.loads(clear[8:end])]
        return [
            (first, last, acls[acl], *times) for first, last, acl, *times in struct.iter_unpack("<QQQqq", clear[end:])
        ]
