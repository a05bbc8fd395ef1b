name: slow

on:
  schedule:
    - cron: "43 1 * * 6"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  shard:
    name: ${{ matrix.shard }}
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        include: # tests/shards.py says which tests each has. The runner brings Chromium.
          - { shard: library, apt: ccache qemu-user g++-aarch64-linux-gnu }
          - { shard: server, apt: nginx-light }
          - { shard: cuda, pip: "--editable .[cuda]" }
          - { shard: second-base }
          - { shard: variants, apt: ccache }
          - { shard: faults, apt: ccache }
          - { shard: fuzz, apt: ccache }
          - { shard: upstream, apt: ccache }
          - { shard: backends, apt: ccache }
          - { shard: packages, apt: qemu-user debootstrap debian-archive-keyring, pip: playwright, root: true }
          - { shard: proof, apt: ccache }
          - { shard: proof-second-base, apt: ccache }
    steps:
      - uses: actions/checkout@v6
      - run: .github/free-disk
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - if: ${{ matrix.apt }}
        env:
          PACKAGES: ${{ matrix.apt }}
        run: sudo apt-get update && xargs sudo apt-get install -y --no-install-recommends <<<"$PACKAGES"
      - if: ${{ matrix.pip }}
        env:
          PACKAGES: ${{ matrix.pip }}
        run: scripts/test --version && xargs .venv/bin/pip install <<<"$PACKAGES"
      - if: ${{ matrix.shard == 'cuda' }}
        run: realpath .venv/lib/*/site-packages/nvidia/cu13/bin >>"$GITHUB_PATH"
      - name: Let the tests mount small disks in a user namespace
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Run the shard
        env:
          SHARD: ${{ matrix.shard }}
          AS_ROOT: ${{ matrix.root }}
        run: |
          ${AS_ROOT:+sudo -E} env "PATH=$PATH" scripts/test --shard "$SHARD" -ra --junitxml=junit.xml
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: junit-${{ matrix.shard }}
          path: junit.xml
