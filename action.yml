name: llamaroll
description: Build a llama.cpp tree and check that recurrent and hybrid models roll back exactly.

inputs:
  source:
    description: The llama.cpp tree to check. Empty for llamaroll's own pinned base.
    default: "."
  base:
    description: A pinned base. With `source`, that base's patches are applied to the tree; without, it is the tree.
    default: ""
  baseline:
    description: A file from `check --write-baseline`. The job then fails only for what has got worse.
    default: ""
  shard:
    description: I/N, to run the Ith of N shares of the scenarios in a job matrix.
    default: 1/1
  architectures:
    description: Architectures to check, separated by commas. Empty for all.
    default: ""
  junit:
    description: Where to write the JUnit XML.
    default: llamaroll-junit.xml

outputs:
  lib-dir:
    description: The folder of the libllama that was checked.
    value: ${{ steps.build.outputs.lib-dir }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false

    - id: cache
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/llamaroll-cache
        key: llamaroll-${{ runner.os }}-${{ runner.arch }}-${{ inputs.base }}-${{ github.sha }}
        restore-keys: llamaroll-${{ runner.os }}-${{ runner.arch }}-${{ inputs.base }}-

    - id: build
      name: Build
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        LLAMAROLL_CACHE: ${{ runner.temp }}/llamaroll-cache
        INPUT_SOURCE: ${{ inputs.source }}
        INPUT_BASE: ${{ inputs.base }}
      run: '"$GITHUB_ACTION_PATH/scripts/action" build'

    - name: Check
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        LLAMAROLL_CACHE: ${{ runner.temp }}/llamaroll-cache
        INPUT_SOURCE: ${{ inputs.source }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_ARCHITECTURES: ${{ inputs.architectures }}
        INPUT_JUNIT: ${{ inputs.junit }}
      run: '"$GITHUB_ACTION_PATH/scripts/action" check'

    # actions/cache itself saves only when the job passes, and a failing check is when a build is needed again.
    - name: Prune the cache
      if: ${{ !cancelled() && steps.cache.outputs.cache-hit != 'true' }}
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        LLAMAROLL_CACHE: ${{ runner.temp }}/llamaroll-cache
      run: '"$GITHUB_ACTION_PATH/scripts/action" prune'

    - if: ${{ !cancelled() && steps.cache.outputs.cache-hit != 'true' }}
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/llamaroll-cache
        key: ${{ steps.cache.outputs.cache-primary-key }}
