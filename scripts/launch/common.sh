# Shared by the launch scripts.

require() {
    if [ -z "${!1:-}" ]; then
        echo "Error: Set $1 to $2." >&2
        exit 2
    fi
}

find_python() {
    if [ -z "${PYTHON:-}" ]; then
        local root
        root="$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)"
        "$root/scripts/setup"
        PYTHON="${MEGAROLL_VENV:-$root/.venv}/bin/python"
    fi
}

# Callers put -- before the module, or torchrun takes megaroll's --n for an abbreviation of its own flags.
run_torchrun() {
    find_python
    exec "$PYTHON" -m torch.distributed.run "$@"
}
