name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        base: ["0.3.38", "0.3.35"]
    steps:
      - uses: actions/checkout@v6
      - uses: ./
        with:
          source: ""
          base: ${{ matrix.base }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: junit-${{ matrix.base }}
          path: llamaroll-junit.xml

  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
