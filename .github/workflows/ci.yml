name: ci

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  # Not in a container: stowage judges mounts more strictly in one, and the tests expect a host.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Unpack Debian's kernels and file servers for the guest suite, since Ubuntu does not offer them
        run: |
          docker run --rm --volume "$PWD:/source" --workdir /source debian:bookworm sh -ec '
            apt-get update -qq
            apt-get install -qq --no-install-recommends e2fsprogs kmod xz-utils
            scripts/install-guest-tools /source/target/tools'
      - run: sudo -E env "PATH=$PATH" .ci/run

  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          # Cargo cannot fetch from a shallow clone.
          fetch-depth: 0
      - run: sudo git config --system --add safe.directory '*'
      - run: sudo -E env "PATH=$PATH" scripts/test-install --debug

  dependencies:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          environment-name: tools
          create-args: cargo-deny actionlint
      - run: micromamba run --name tools cargo deny --locked check
      - run: micromamba run --name tools actionlint
