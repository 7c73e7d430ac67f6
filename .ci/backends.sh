# The steps for OpenCL and plug-ins. Sourced by `run`.

# on_top_of_tools NAME PACKAGE...: an environment with those packages too, which other steps do not see.
on_top_of_tools() {
  local env=$work/$1 packages='import site; print(site.getsitepackages()[0])'
  shift
  rm -rf "$env"
  python3 -m venv --without-pip "$env"
  "$python" -c "$packages" >"$("$env/bin/python" -c "$packages")/tools.pth"
  "$env/bin/python" -m pip install -q "$@"
}

# The suite includes conformance, as it does on cpu and CUDA. Ranks and copies to CUDA run in `tools`
# itself, the only place where MPI's launcher and NVRTC are found.
opencl() {
  debian pocl-opencl-icd
  on_top_of_tools opencl "$(echo "$work"/dist/*.whl)[opencl]"
  "$work/opencl/bin/python" -m pytest --device opencl:0 -k opencl
  PYTHONPATH=$(echo "$work"/opencl/lib/*/site-packages)
  export PYTHONPATH
  "$python" -m pytest --device opencl:0 --ranks "tests/test_distributed.py::test_every_operation_over_mpi[opencl:0-2]"
  "$cudasim" "$python" -m pytest --device opencl:0 tests/test_opencl.py -k every_other_device
}

# The porting guide's backend, as a package of its own. -P keeps the checkout off the path.
plugin() {
  on_top_of_tools plugin ./docs/examples/toy-backend
  "$work/plugin/bin/python" -P -m devaddr info | grep '^toy:1 '
  "$work/plugin/bin/python" -P -m devaddr conformance toy:0
}
