"""What users stored must always open. Each folder in tests/stored holds a home, its made-up root key, and protected
files, as one version of the formats wrote them. Folders are only ever added."""

import json
import shutil

import pytest
from conftest import ROOT


@pytest.mark.parametrize("version", sorted(path.name for path in (ROOT / "tests/stored").iterdir()))
def test_a_stored_home_and_its_files_open_whole(cr, version):
    stored = shutil.copytree(ROOT / "tests/stored" / version, cr.folder / "stored")
    cr.home, cr.root_key = stored / "home", stored / "test-root.key"
    cr.root_key.chmod(0o600)
    assert json.loads(cr("sql", "--as", "ana", "-o", "json", "SELECT * FROM people").stdout) == json.loads(
        (stored / "seen-by-ana.json").read_text()
    )
    files = [path for path in [*(stored / "files").iterdir(), *cr.stored_files()] if path.suffix != ".cloakroom"]
    assert len(files) == 11
    for path in files:
        assert cr("unprotect", path, "--out", "-").stdout == (stored / "people.csv").read_bytes(), path.name
