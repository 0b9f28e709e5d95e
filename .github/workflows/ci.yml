name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  make:
    name: make ${{ matrix.targets }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, targets: demo test }
          - { os: windows-latest, targets: demo test }
          - { os: macos-latest, targets: demo test }
          - { os: ubuntu-latest, targets: lint docs wheel-check }
          - { os: ubuntu-latest, targets: exhaustive }
    steps:
      - name: Keep the line endings of the stored fixtures
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install make
        if: runner.os == 'Windows'
        run: choco install make --no-progress
      - name: Make space for PyTorch's CUDA build
        if: runner.os == 'Linux'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make PYTHON=python ${{ matrix.targets }}
