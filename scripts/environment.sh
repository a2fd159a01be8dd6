# Sourced by the other scripts: makes .venv with the pinned dependencies, and puts it on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

if ! cat "$root/pyproject.toml" "$root/scripts/requirements.txt" | cmp -s - "$venv/.installed"; then
    echo "Setting up $venv. The first time, this downloads several GB." >&2
    if [ ! -x "$venv/bin/uv" ]; then
        python3 -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet uv
    fi
    # Without bytecode, every start of vLLM would compile it anew wherever Python may not cache it.
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --compile-bytecode \
        --requirement "$root/scripts/requirements.txt" --editable "$root"
    cat "$root/pyproject.toml" "$root/scripts/requirements.txt" >"$venv/.installed"
fi

export PATH=$venv/bin:$PATH
export VLLM_NO_USAGE_STATS=${VLLM_NO_USAGE_STATS:-1}
