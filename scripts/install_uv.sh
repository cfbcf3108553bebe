#!/bin/sh
# Usage: install_uv.sh DIRECTORY
# Install the uv version in constraints.txt as DIRECTORY/bin/uv. Nothing outside DIRECTORY is modified.
set -eu
version=$(sed -n 's/^uv==\([^ ]*\).*/\1/p' "$(dirname "$0")/../constraints.txt")
mkdir -p "$1"
directory=$(cd "$1" && pwd)
# Inside the checkout, pyenv's python3 fails unless pyenv itself has the version in .python-version.
cd /

if python3 -m pip --version >/dev/null 2>&1; then
  # --target needs neither ensurepip nor a virtual environment, and an externally managed Python permits it.
  PIP_REQUIRE_VIRTUALENV=0 PIP_USER=0 PIP_ROOT_USER_ACTION=ignore \
    python3 -m pip install -q --upgrade --only-binary :all: --target "$directory" "uv==$version"
elif python3 -c 'import ensurepip' 2>/dev/null; then
  python3 -m venv "$directory"
  "$directory/bin/python" -m pip install -q --only-binary :all: "uv==$version"
else
  echo "python3 has no pip. Running the standalone installer of uv $version." >&2
  curl -LsSf "https://astral.sh/uv/$version/install.sh" | UV_UNMANAGED_INSTALL="$directory/bin" sh
fi

if [ ! -x "$directory/bin/uv" ]; then
  echo "error: uv could not be installed. Install uv or pip with the system's package manager, and run make again." >&2
  exit 1
fi
