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

jobs:
  cpu:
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
        env:
          PIP_NO_CACHE_DIR: "1"
