name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install 'cibuildwheel>=3,<4'
      - run: python -m cibuildwheel --output-dir wheels
        env:
          # One wheel serves every Python from 3.10 on.
          CIBW_BUILD: cp310-manylinux* cp310-macosx_arm64 cp310-win_amd64
          CIBW_ARCHS: auto64
          CIBW_ENVIRONMENT: PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
          CIBW_TEST_REQUIRES: pytest
          CIBW_TEST_SOURCES: tests
          # The extension is optional, so a wheel without it would build, and must fail here.
          CIBW_TEST_COMMAND: >-
            python -c "from triflow import native; assert native.applies(), native.describe_path()"
            && python -m pytest tests/test_native.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheels/*.whl
