name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_NO_CACHE_DIR: "1"

jobs:
  # Lint and every test, with the pinned clients and upstream as a peer.
  full:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for two environments with torch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  # The ends of the supported range, with no clients: their pins do not cover it.
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "2.6" }
          - { python: "3.14", torch: "2.14" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for torch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pip install "torch==${{ matrix.torch }}.*" "setuptools>=77" hypothesis pytest pytest-timeout -e .
      - run: pytest -m "not peer" --ignore tests/clients --ignore tests/test_examples.py

  # Compiles the CUDA kernels for sm_80 and sm_90, and for a wheel. Needs no GPU.
  nvcc:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for CUDA
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends nvidia-cuda-toolkit
      - name: Fail if nvcc is missing, since the tests would only skip
        run: nvcc --version
      - run: pip install -r requirements/torch.txt "setuptools>=77" hypothesis pytest pytest-timeout -e .
      - run: pytest -rs tests/ops/test_cuda.py tests/test_packaging.py

  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install build twine
      - run: python -m build
      - run: twine check --strict dist/*
      - run: pip install -r requirements/torch.txt dist/*.whl
      - name: Use it away from the checkout
        working-directory: ${{ runner.temp }}
        run: |
          deepspeed --help
          python -c "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
