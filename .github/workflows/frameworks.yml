name: Frameworks

on:
  schedule:
    - cron: "43 5 * * 2"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_NO_CACHE_DIR: "1"

jobs:
  # Fails when a framework's job breaks, resumes wrongly, or gives other results than it does on upstream.
  frameworks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        framework: [llama-factory, openrlhf, ms-swift, axolotl, arctic-training, sentence-transformers]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for two environments with torch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Train, resume, export and compare
        shell: bash # Named so that it sets pipefail.
        run: make frameworks ONLY=${{ matrix.framework }} | tee results.txt
      - name: Show the table
        if: always()
        run: grep '^|' results.txt >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs-${{ matrix.framework }}
          path: output/frameworks/*/*/log.txt
