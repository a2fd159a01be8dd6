# Sourced by the other scripts: makes an environment with the pinned dependencies, and puts it on
# PATH. That is .venv with the newest vLLM, or .venv-$vllm if $vllm names another.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
newest=0.36
python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || newest=0.30
vllm=${vllm:-$newest}
venv=$root/.venv
[ "$vllm" = "$newest" ] || venv=$venv-$vllm
lock=$root/scripts/locks/vllm-$vllm.txt

if [ ! -f "$lock" ]; then
    echo "There are no pins for vLLM $vllm. Add that version to scripts/lock, and run it." >&2
    exit 2
fi
if ! cat "$root/pyproject.toml" "$lock" | cmp -s - "$venv/.installed"; then
    echo "Setting up $venv. The first time, this downloads several GB." >&2
    if [ ! -x "$venv/bin/uv" ]; then
        python3 -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet uv
    fi
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --exact \
        --requirement "$lock" --editable "$root"
    cat "$root/pyproject.toml" "$lock" >"$venv/.installed"
fi

export PATH=$venv/bin:$PATH
export VLLM_NO_USAGE_STATS=${VLLM_NO_USAGE_STATS:-1}
# Without bytecode, every start would compile torch and vLLM anew.
unset PYTHONDONTWRITEBYTECODE
