# What ./dev's commands need before they can start: packages, a virtual environment, a build.

BUILD_PACKAGES=(g++ git ccache libhwy-dev librandom123-dev libdlpack-dev libgtest-dev libbenchmark-dev)

# Lets checkouts in different folders share the compiler cache.
export CCACHE_BASEDIR=$PWD

# The tests start many interpreters, and each would compile all of PyTorch again.
unset PYTHONDONTWRITEBYTECODE

system_packages() {
  local missing=() package sudo=()
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so these are not installed for you: $*" >&2
    return
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    sudo=(sudo)
    # Asking for a password would only annoy, or report, a user who may not use sudo.
    if ! sudo -n true 2>/dev/null && [[ ! " $(id -nG) " =~ \ (sudo|wheel|admin)\  ]]; then
      echo "Going on without root, and so without: apt-get install ${missing[*]}" >&2
      return
    fi
  fi
  echo "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "${missing[@]}" >/dev/null
}

# find_python MINOR: prints a Python 3 at least that new, with its headers and venv.
find_python() {
  local candidate
  for candidate in ${PYTHON:-} python3 python3.{12,13,14,11} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do
    "$candidate" - "$1" 2>/dev/null <<'EOF' && return
import ensurepip, os, sys, sysconfig
assert sys.version_info >= (3, int(sys.argv[1]))
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")
print(sys.executable)
EOF
  done
  echo "Found no Python 3.$1 or later with headers and venv: install one, or name it in PYTHON." >&2
  return 1
}

# python_environment GROUP...: activates .venv, with these dependency groups of pyproject.toml.
python_environment() {
  system_packages "${BUILD_PACKAGES[@]}"
  if command -v ccache >/dev/null; then
    export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  fi
  if [[ ! -x .venv/bin/uv ]]; then
    find_python 11 &>/dev/null || system_packages python3-dev python3-venv
    local python
    python=$(find_python 11)
    "$python" -m venv .venv
    .venv/bin/pip install --quiet uv
  fi
  source .venv/bin/activate
  # Trust the certificates that the system, and so pip and apt, trust.
  [[ -n ${SSL_CERT_FILE:-} || ! -f /etc/ssl/certs/ca-certificates.crt ]] ||
    export SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
  echo "Checking the Python packages for: $*"
  uv pip install --quiet "${@/#/--group=}"
}

# configure NAME [CMAKE OPTIONS]
configure() {
  cmake -S . -B "build/$1" -G Ninja --log-level=NOTICE -DSHARDINIT_WERROR="${CI:-OFF}" "${@:2}"
}

configure_release() {
  configure release -DSHARDINIT_{TESTS,BENCHMARKS,PYTHON}=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
    -DPython_EXECUTABLE="$PWD/.venv/bin/python"
}

# build_release [TARGET...]: also makes the package importable from its sources.
build_release() {
  configure_release
  cmake --build build/release --target "${@:-all}"
  use_extension_of release
}

# use_extension_of BUILD: the active environment imports the package's sources, with that extension.
use_extension_of() {
  find "$PWD/build/$1/python" -maxdepth 1 -name '_core.*.so' -exec ln -sf {} python/shardinit/ \;
  echo "$PWD/python" >"$(python -c 'import site; print(site.getsitepackages()[0])')/shardinit.pth"
}

# conda_environment DIR PACKAGE...: installs from conda-forge, which needs no root.
conda_environment() {
  if ! command -v micromamba >/dev/null; then
    echo "This command needs micromamba on PATH: see https://mamba.readthedocs.io" >&2
    return 1
  fi
  local wanted="${*:2}"
  [[ ! -f $1/wanted || $(<"$1/wanted") != "$wanted" ]] || return 0
  echo "Installing $wanted"
  micromamba create --quiet --yes --prefix "$PWD/$1" --override-channels --channel conda-forge "${@:2}"
  echo "$wanted" >"$1/wanted"
}

# packaged_cuda_tool NAME [ARGS]: runs a program of the dependency group cuda-tools.
packaged_cuda_tool() {
  local programs=("$VIRTUAL_ENV"/lib/python*/site-packages/nvidia/*/bin/"$1")
  "${programs[0]}" "${@:2}"
}

# foreign_packages ARCHITECTURE DIR PACKAGE...: unpacks packages without installing them.
foreign_packages() {
  local root=$PWD/$2 package
  local options=(-qq -oAPT::Architecture="$1" -oAPT::Architectures="$1" -oAPT::Sandbox::User=root
    -oDir::State::Lists="$root/lists" -oDir::Cache="$root/lists")
  [[ ! -d $root/usr ]] || return 0
  mkdir -p "$root/lists/partial"
  apt-get "${options[@]}" update
  (cd "$root" && apt-get "${options[@]}" download "${@:3}")
  for package in "$root"/*.deb; do dpkg -x "$package" "$root"; done
}

# Prints a folder with one library's headers and none of the host's others, for a cross compiler.
only_headers() {
  mkdir -p build/headers
  ln -sfn "/usr/include/$1" "build/headers/$1"
  echo "$PWD/build/headers"
}

# What an offline GPU machine is unlikely to have. It must have a compiler, the CUDA Toolkit, and
# Python with NumPy and JAX. Nothing here depends on the version of Python.
gpu_dependencies() {
  python_environment build
  local root
  root=$(realpath -m "$1")
  mkdir -p "$root/debs"
  # The -dev packages' links point into these, whose names carry a version.
  local runtimes=$(apt-cache depends libhwy-dev libbenchmark-dev | grep -oE 'lib(hwy|benchmark)[0-9]\S*')
  (cd "$root/debs" && apt-get download -qq -oAPT::Sandbox::User=root lib{hwy,random123,dlpack,gtest,benchmark}-dev $runtimes)
  pip download --quiet --dest "$root/wheels" --only-binary=:all: pip pybind11 cmake ninja pytest
}
