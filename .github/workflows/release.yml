name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
      - if: ${{ runner.os == 'Linux' }}
        run: .github/free-disk
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - if: ${{ runner.os == 'Linux' }}
        run: scripts/wheel --out dist --cuda
      - if: ${{ runner.os != 'Linux' }}
        run: scripts/wheel --out dist
      - name: Install the wheels, and check every architecture on the CPU
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-cache-dir dist/*.whl
          cd "$RUNNER_TEMP" && venv/bin/llamaroll check && venv/bin/llamaroll run -- llama-server --version
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.runner }}
          path: dist
          if-no-files-found: error

  image:
    needs: wheel # An image is published at once, so the checks must have passed.
    strategy:
      fail-fast: false
      matrix:
        include:
          - { backend: cpu, builder: "ubuntu:24.04", runtime: "ubuntu:24.04" }
          - { backend: vulkan, builder: "ubuntu:24.04", runtime: "ubuntu:24.04" }
          - backend: cuda
            builder: nvidia/cuda:12.8.1-devel-ubuntu24.04
            runtime: nvidia/cuda:12.8.1-runtime-ubuntu24.04
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v6
      - if: ${{ matrix.backend == 'cuda' }}
        run: .github/free-disk
      - uses: docker/setup-buildx-action@v3
      - if: ${{ vars.REGISTRY && github.ref_type == 'tag' }}
        id: login
        uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - id: names
        uses: docker/metadata-action@v5
        with:
          images: ${{ vars.REGISTRY || 'localhost' }}/${{ github.repository }}
          flavor: latest=false
          tags: |
            type=raw,value=${{ matrix.backend }}
            type=ref,event=tag,prefix=${{ matrix.backend }}-
      - uses: docker/build-push-action@v6
        with:
          context: .
          file: Containerfile
          push: ${{ steps.login.outcome == 'success' }}
          tags: ${{ steps.names.outputs.tags }}
          build-args: |
            BACKEND=${{ matrix.backend }}
            BUILDER=${{ matrix.builder }}
            RUNTIME=${{ matrix.runtime }}

  draft:
    if: ${{ github.ref_type == 'tag' }}
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: dist-* # Docker's build records are artifacts too, and cannot be unpacked.
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
