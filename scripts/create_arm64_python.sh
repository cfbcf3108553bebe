#!/bin/sh
# Usage: create_arm64_python.sh DIRECTORY
# Create DIRECTORY/python: an Arm64 Python with numpy and onnxruntime on an emulated Cortex-A72, the processor of a
# Raspberry Pi 4. It shows outputs, not speed. Needs micromamba, uv and qemu-aarch64.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
version=$(cat "$root/.python-version")
mkdir -p "$1/guest/proc"
directory=$(cd "$1" && pwd)

micromamba create -q -y -p "$directory/prefix" --platform linux-aarch64 -c conda-forge "python=$version" sysroot_linux-aarch64
"${UV:-uv}" pip install -q --compile-bytecode --python "$version" --target "$directory/site" \
  --python-platform aarch64-manylinux_2_28 -c "$root/constraints.txt" onnxruntime numpy
for name in lib lib64 usr; do
  ln -sfn "$directory/prefix/aarch64-conda-linux-gnu/sysroot/$name" "$directory/guest/$name"
done
# Importing onnxruntime crashes unless this file lists every processor.
for index in $(seq 0 $(($(nproc --all) - 1))); do
  printf 'processor\t: %s\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 1\n\n' "$index"
done > "$directory/guest/proc/cpuinfo"

cat > "$directory/python" <<'SCRIPT'
#!/bin/sh
directory=$(cd "$(dirname "$0")" && pwd)
exec qemu-aarch64 -cpu cortex-a72 -L "$directory/guest" -E "LD_LIBRARY_PATH=$directory/prefix/lib" \
  -E "PYTHONPATH=$directory/site" -E ORT_DISABLE_TELEMETRY=1 "$directory/prefix/bin/python3" "$@"
SCRIPT
chmod +x "$directory/python"
