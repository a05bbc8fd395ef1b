name: newest

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  rebase:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - name: Carry the series to the newest llama-cpp-python, and check it
        run: scripts/llamaroll rebase --onto latest
      - name: Show what pinning it changes
        run: git status --short
