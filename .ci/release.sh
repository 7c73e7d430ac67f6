# The steps that check what users install, and on which versions. Sourced by `run`.

# as_a_user REQUIREMENT: install it alone, outside the checkout, and run each command.
as_a_user() (
  local checkout=$PWD
  outside=$(mktemp -d)
  trap 'rm -rf "$outside"' EXIT
  cd "$outside"
  python3 -m venv --without-pip venv
  "$python" -m pip --python venv/bin/python install -q "$1"
  PATH=$outside/venv/bin:$PATH bash -eux "$checkout/.ci/commands.sh"
)

# The wheel holds the package as git has it, the catalogue, the engine, and of the engine's source only two headers.
wheel() {
  diff <(git ls-files devaddr formats | sed 's,^formats/,devaddr/_formats/,' | grep -vP '/native/(?!(cast|scaled)\.h$)' | sort) \
    <("$python" -m zipfile --list "$work"/dist/*.whl | awk 'NR > 1 { print $1 }' | grep -vP '/$|\.dist-info/|/_core\..*so$' | sort)
  as_a_user "$work"/dist/*.whl
}

# The public names, the manual's code, the examples and the plug-in of release 0.1.0, which git's history must have.
release_0_1() {
  local old=$work/release-0.1
  rm -rf "$old"
  mkdir "$old"
  git archive 176af9a README.md docs tests/public.txt | tar -x -C "$old"
  "$python" .ci/compatibility.py "$old"
  on_top_of_tools old-plugin --no-deps "$old/docs/examples/toy-backend"
  "$work/old-plugin/bin/python" -P -m devaddr conformance toy:0
}

# The git URL gives the last commit, not the working tree.
installs() {
  as_a_user "$work"/dist/*.tar.gz
  as_a_user "git+file://$PWD@$(git rev-parse HEAD)"
}

# actionlint checks the workflow's scripts with shellcheck. Building the wheels takes Docker, so that is not done here.
workflow() {
  local bin=$work/workflow/bin
  [[ -x $bin/actionlint ]] || conda_forge "$work/workflow" actionlint shellcheck
  "$bin/actionlint" -shellcheck "$bin/shellcheck" .github/workflows/*.yml
  python3 -m venv "$work/cibuildwheel"
  "$work/cibuildwheel/bin/pip" install -q 'cibuildwheel~=4.4'
  "$work/cibuildwheel/bin/cibuildwheel" --platform linux --print-build-identifiers
}

# whole_suite PYTHON: on every device there is. -P makes it test the installed package, not the checkout.
whole_suite() {
  "$1" -m pip install -q mpich
  "$1" -V
  "$1" -m pip list --format freeze | xargs
  "$1" -P -m pytest --device cpu
  "$1" -P -m pytest --device cpu --ranks "tests/test_distributed.py::test_every_operation_over_mpi[cpu-2]"
  "$1" -P -m pytest --device opencl:0 -k opencl
  if [[ -x $cudasim ]]; then "$cudasim" "$1" -P -m pytest --device cuda:0; else echo "no $cudasim: CUDA is untested"; fi
}

# Each `name>=version` of pyproject.toml at that version. Where a name comes twice, the first bound is the lower.
oldest() {
  local env=$work/oldest
  debian pocl-opencl-icd
  conda_forge "$env" "python==$(grep -oP '^requires-python = ">=\K[\d.]+' pyproject.toml).0" pip
  grep -oP '"\K[\w-]+>=[\d.]+' pyproject.toml | awk -F '>=' '!seen[$1]++ { print $1 "==" $2 }' >"$env/bounds.txt"
  "$env/bin/python" -m pip install -q -c "$env/bounds.txt" scikit-build-core nanobind cmake ninja \
    pytest pytest-timeout hypothesis safetensors
  PATH=$env/bin:$PATH "$env/bin/python" -m pip install -q -c "$env/bounds.txt" --no-build-isolation '.[cuda12,mpi,opencl]'
  whole_suite "$env/bin/python"
}

# The last Python among the classifiers, in its build with the GIL.
newest() {
  local env=$work/newest version
  version=$(grep -oP 'Python :: \K3\.\d+' pyproject.toml | tail -1)
  debian pocl-opencl-icd
  conda_forge "$env" "python=$version.*=*_cp${version/./}" pip
  "$env/bin/python" -m pip install -q '.[test,mpi,opencl]'
  whole_suite "$env/bin/python"
}

# The package is cross-compiled, and an aarch64 Python runs the tests of the engine under qemu.
aarch64_tests() {
  local env=$work/aarch64 version
  version=$(python3 -c 'import sysconfig; print(sysconfig.get_python_version())')
  debian g++-aarch64-linux-gnu qemu-user
  conda_forge "$env" --platform linux-aarch64 --no-pyc "python=$version"
  python3 -m venv "$env/host"
  local install=("$env/host/bin/pip" install -q --target "$env/lib/python$version/site-packages")
  "${install[@]}" --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    numpy ml-dtypes tqdm xxhash pytest pytest-timeout hypothesis
  CXX=aarch64-linux-gnu-g++ SETUPTOOLS_EXT_SUFFIX=.cpython-${version/./}-aarch64-linux-gnu.so SKBUILD_WHEEL_PY_API='' \
    CMAKE_ARGS="-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DPython_INCLUDE_DIR=$env/include/python$version" \
    "${install[@]}" --no-deps .
  # The script becomes sys.executable, so that tests can start Python too.
  printf '#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "%s" "$@"\n' "$env/bin/python" >"$env/bin/emulated"
  chmod +x "$env/bin/emulated"
  "$env/bin/emulated" -P -m devaddr info
  "$env/bin/emulated" -P -m pytest --device cpu --timeout 3000 "${engine_tests[@]}"
}
