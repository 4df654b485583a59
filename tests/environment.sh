# Sourced from the project's root. Sets $target, Cargo's output folder, and $python, an interpreter that has
# the libraries of tests/requirements.txt. Adds to PATH what .ci/run installs.
target=$(cargo metadata --format-version 1 --no-deps | python3 -c 'import json, sys; print(json.load(sys.stdin)["target_directory"])')
python="$target/python/bin/python"
if ! cmp -s tests/requirements.txt "$target/python/requirements.txt"; then
    [ -x "$python" ] || python3 -m venv "$target/python"
    "$python" -m pip install --quiet --disable-pip-version-check -r tests/requirements.txt
    cp tests/requirements.txt "$target/python/"
fi
export PYTHONDONTWRITEBYTECODE=1
for folder in "$target/programs/bin" /usr/lib/postgresql/*/bin; do
    if [ -d "$folder" ]; then PATH="$PATH:$folder"; fi
done
