name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install ziglang wheel
      - run: python scripts/build_wheels.py dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-24.04, wheel: manylinux*x86_64 }
          - { system: ubuntu-24.04-arm, wheel: manylinux*aarch64 }
          - { system: macos-15, wheel: macosx* }
          - { system: windows-2025, wheel: win_amd64 }
    runs-on: ${{ matrix.system }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: dist
      - run: pip install dist/*-${{ matrix.wheel }}.whl hypothesis pytest pytest-xdist transformers
      - run: gemma3n doctor --quick --device cpu | tee report && ! grep "kernels  *reference" report
      - run: gemma3n generate -m demo --device cpu "What news, my lord?"
      - run: >-
          pytest -q tests/kernels/test_native_calls.py tests/kernels/test_native_operations.py
          tests/kernels/test_native_products.py tests/engine/test_saved.py tests/convert/test_convert_safety.py

  windows-from-source:
    runs-on: windows-2025
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install .
      - run: gemma3n doctor --quick --device cpu | tee report && ! grep "kernels  *reference" report
