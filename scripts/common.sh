# shellcheck shell=bash
# Shared by the scripts: installing what is missing, and building. Sourced, not run.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1

BUILD_PACKAGES=(gcc libc6-dev cmake ninja-build pkg-config libzmq3-dev libczmq-dev libmsgpack-dev
    libsqlite3-dev libjansson-dev libxxhash-dev libmicrohttpd-dev uthash-dev zlib1g-dev
    libopenblas-dev libgnutls28-dev libexpat1-dev)
# Any build of libcurl will do, and to install one removes the other.
command -v curl-config >/dev/null || BUILD_PACKAGES+=(libcurl4-gnutls-dev)

# pip takes several times as long for gigabytes.
UV=(env UV_SYSTEM_CERTS=1 build/venv/bin/uv)

note() {
    echo "== $*" >&2
}

die() {
    echo "$*" >&2
    exit 1
}

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || die "$output"$'\n'"failed: $*"
}

install_packages() {
    local missing=() as_root=() package
    if ! command -v dpkg-query >/dev/null; then
        note "not Debian or Ubuntu: assuming that you have the equivalents of: $*"
        return
    fi
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    note "installing ${missing[*]}"
    # One unreachable source fails the update, though the packages may come from another.
    "${as_root[@]}" apt-get update -qq >&2 || true
    quietly "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y \
        --no-install-recommends -o DPkg::Lock::Timeout=120 "${missing[@]}"
}

# Makes build/venv hold tests/requirements.txt.
install_python_tools() {
    install_packages python3 python3-venv
    cmp -s tests/requirements.txt build/venv/requirements.txt && return
    note "installing the Python tools into build/venv"
    local python=/usr/bin/python3
    [[ -x $python ]] || python=python3
    quietly "$python" -m venv build/venv
    quietly build/venv/bin/pip install -r tests/requirements.txt
    cp tests/requirements.txt build/venv/requirements.txt
}

# Debian has no S3 server.
install_seaweedfs() {
    command -v weed >/dev/null || [[ -x build/tools/seaweedfs/bin/weed ]] && return
    if ! command -v micromamba >/dev/null; then
        note "without SeaweedFS's weed or micromamba on the PATH, nothing is tried on a bucket"
        return
    fi
    note "installing SeaweedFS into build/tools"
    quietly micromamba create -y -p "$PWD/build/tools/seaweedfs" -c conda-forge 'seaweedfs>=4.18'
}

# configure NAME [CMAKE_OPTION...] sets up build/NAME.
configure() {
    install_packages "${BUILD_PACKAGES[@]}"
    quietly cmake -S . -B "build/$1" -G Ninja "${@:2}"
}

build() {
    configure "$@"
    note "building build/$1"
    quietly cmake --build "build/$1"
}

# Where there is no CUDA toolkit, installs NVIDIA's packages of it into build/cuda (1 GB).
install_cuda() {
    command -v nvcc >/dev/null || [[ -x ${CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]] && return
    install_packages g++
    install_python_tools
    export CUDA_HOME=$PWD/build/cuda/nvidia/cu13
    cmp -s tests/requirements-cuda.txt build/cuda/requirements.txt && return
    note "installing the CUDA toolkit into build/cuda"
    quietly "${UV[@]}" pip install --python build/venv --target build/cuda \
        --requirements tests/requirements-cuda.txt
    cp tests/requirements-cuda.txt build/cuda/requirements.txt
}

build_wheel() {
    install_packages "${BUILD_PACKAGES[@]}"
    install_python_tools
    note "building the wheel into build/dist"
    rm -rf build/dist
    quietly "${UV[@]}" build --wheel --python build/venv --out-dir build/dist \
        --config-setting build-dir=build/wheel
}

# Makes build/frameworks a virtual environment with PyTorch, PaddlePaddle and this checkout's wheel.
install_wheel() {
    local wheel
    build_wheel
    note "installing it into build/frameworks, with PyTorch and PaddlePaddle (6 GB)"
    [[ -d build/frameworks ]] || quietly "${UV[@]}" venv --python build/venv build/frameworks
    wheel=$(echo build/dist/*.whl)
    quietly "${UV[@]}" pip install --python build/frameworks --reinstall-package paceline \
        "${wheel}[torch,paddle,transformers,lightning]" torchvision trl peft datasets \
        tensorboard wandb --requirements tests/requirements.txt
    # Without its bytecode, each worker would compile PyTorch again.
    unset PYTHONDONTWRITEBYTECODE
}

# Makes build/oldest hold tests/requirements-oldest.txt. It takes the rest from build/frameworks.
install_oldest() {
    cmp -s tests/requirements-oldest.txt build/oldest/requirements.txt && return
    note "installing the oldest releases that the adapters claim into build/oldest"
    quietly "${UV[@]}" venv --clear --python build/venv build/oldest
    quietly "${UV[@]}" pip install --python build/oldest --no-deps \
        --requirements tests/requirements-oldest.txt
    realpath --relative-to build/oldest/lib/*/site-packages build/frameworks/lib/*/site-packages \
        >"$(echo build/oldest/lib/*/site-packages)/frameworks.pth"
    cp tests/requirements-oldest.txt build/oldest/requirements.txt
}
